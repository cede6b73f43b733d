"""What the user's arguments for Codex's own UI mean to Veil, as of version 0.177."""

# ruff: noqa: SIM905

import re
from collections.abc import Iterator, Sequence

from veil.core.native import CommandLine

_MANAGING = frozenset(
    """login logout mcp plugin completion update doctor sandbox debug apply a archive delete unarchive
    features migrate-rollouts migrate-nfs-db help -h --help -V --version""".split()
)
_ELSEWHERE = frozenset(
    """exec e review agents app-server remote-control exec-server queue cloud --remote -p --profile --oss
    --worktree""".split()
)
_WITH_VALUE = frozenset(
    """-c --config --enable --disable --remote --remote-auth-token-env -i --image -m --model --local-provider
    -p --profile -s --sandbox -C --cd --add-dir -a --ask-for-approval""".split()
)
_FOR_THE_SERVER = frozenset("-c --config --enable --disable --strict-config".split())
_LASTING = _FOR_THE_SERVER | frozenset("-m --model --search --no-alt-screen".split())


def _split(arguments: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Each flag with its value. A word that belongs to none has an empty flag."""
    words = iter(arguments)
    for word in words:
        if word == "--":
            yield from (("", rest) for rest in words)
        elif word in _WITH_VALUE:
            yield word, next(words, None)
        elif word.startswith("--") and "=" in word:
            yield word.partition("=")[0], word.partition("=")[2]
        elif word[:2] in _WITH_VALUE:
            yield word[:2], word[2:].removeprefix("=")
        else:
            yield (word, None) if word.startswith("-") else ("", word)


def _only(flags: frozenset[str], arguments: Sequence[str]) -> list[str]:
    parts = (part for part in _split(arguments) if part[0] in flags)
    return [word for part in parts for word in part if word is not None]


def parse(arguments: Sequence[str]) -> CommandLine:
    parts = list(_split(arguments))
    words = [value or "" for flag, value in parts if not flag]
    names = [*words[:1], *(flag for flag, _ in parts)]
    if words[:1] in (["resume"], ["fork"]):
        words = words[1:] if "--last" in names else words[2:]
    return CommandLine(
        given=tuple(arguments),
        lasting=tuple(_only(_LASTING, arguments)),
        prompt=("--", *words) if words else (),
        folder=(_only(frozenset({"-C", "--cd"}), arguments) or ["."])[-1],
        runs_agent=_MANAGING.isdisjoint(names),
        unwatchable=next((name for name in names if name in _ELSEWHERE), None),
    )


def for_server(arguments: Sequence[str]) -> list[str]:
    """The agent runs in the app-server, so that must have the user's overrides too."""
    searches = any(flag == "--search" for flag, _ in _split(arguments))
    return [*_only(_FOR_THE_SERVER, arguments), *(['--config=web_search="live"'] if searches else [])]


def without_folder(arguments: Sequence[str]) -> list[str]:
    """Less any `--cd`, since the UI starts in that folder already."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    pairs = zip(["", *arguments], arguments[:end], strict=False)
    kept = (
        word for before, word in pairs if before not in ("-C", "--cd") and not re.match("-C|--cd\\b", word)
    )
    return [*kept, *arguments[end:]]
