"""What the user's arguments for Claude Code's own UI mean to Veil, as of version 2.1.358."""

# ruff: noqa: SIM905

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from veil.core.errors import UsageError
from veil.core.messages import JsonObject
from veil.core.native import CommandLine
from veil.core.tasks import PermissionMode

MODES: dict[str, PermissionMode] = {
    "plan": "plan",
    "acceptEdits": "acceptEdits",
    "auto": "acceptEdits",
    "bypassPermissions": "bypassPermissions",
}
"""Any other is `default`."""
_MANAGING = frozenset(
    """accept-program auth auto-mode config doctor gateway import install logs mcp plugin plugins purge rm
    setup-token stop kill update upgrade -h --help -v --version""".split()
)
_ELSEWHERE = frozenset(
    """agents attach respawn ultrareview -p --print --bg --background --cloud --desktop --environment
    --tmux""".split()
)
_SWITCHES = frozenset(
    """--allow-dangerously-skip-permissions --ax-screen-reader --bare --bg --background --brief --chrome -c
    --continue --dangerously-skip-permissions --desktop --disable-slash-commands --fork-session --ide
    --exclude-dynamic-system-prompt-sections --no-chrome -p --print --restricted --safe-mode
    --strict-mcp-config --tmux --verbose""".split()
)
_LISTS = frozenset(
    """--add-dir --allowedTools --allowed-tools --betas --disallowedTools --disallowed-tools --file
    --mcp-config --tools""".split()
)
_ONCE = frozenset(
    """-c --continue -r --resume --session-id --fork-session --from-pr --teleport -w --worktree --file -n
    --name --permission-mode --dangerously-skip-permissions""".split()
)
_ACTING = ("Bash", "Edit", "Read", "WebFetch", "WebSearch")


class Argument(NamedTuple):
    flag: str
    """Empty for a word that belongs to none."""
    values: tuple[str, ...]
    words: tuple[str, ...]
    """As they were given."""


def split(arguments: Sequence[str]) -> Iterator[Argument]:
    """A flag that is not known here takes the next word, unless that is a flag too."""
    start = 0
    while start < len(arguments):
        word, end = arguments[start], start + 1
        flag, equals, value = word.partition("=")
        if word == "--":
            yield Argument("", tuple(arguments[end:]), tuple(arguments[start:]))
            return
        if not word.startswith("-"):
            yield Argument("", (word,), (word,))
        elif equals:
            yield Argument(flag, (value,), (word,))
        else:
            most = 0 if flag in _SWITCHES else len(arguments) if flag in _LISTS else 1
            while end < min(len(arguments), start + 1 + most) and not re.match(r"--?\w\S*$", arguments[end]):
                end += 1
            yield Argument(flag, tuple(arguments[start + 1 : end]), tuple(arguments[start:end]))
        start = end


def parse(arguments: Sequence[str]) -> CommandLine:
    parts = list(split(arguments))
    prompt = [value for part in parts if not part.flag for value in part.values]
    names = [*prompt[:1], *(part.flag for part in parts)]
    lasting = [word for part in parts if part.flag and part.flag not in _ONCE for word in part.words]
    modes = [MODES.get("".join(part.values), "default") for part in parts if part.flag == "--permission-mode"]
    if "--dangerously-skip-permissions" in names:
        modes.insert(0, "bypassPermissions")
        lasting.append("--allow-dangerously-skip-permissions")
    return CommandLine(
        given=tuple(arguments),
        lasting=tuple(lasting),
        prompt=("--", *prompt) if prompt else (),
        mode=modes[-1] if modes else None,
        denied=tuple(rule for part in parts for rule in _denied(part)),
        runs_agent=_MANAGING.isdisjoint(names),
        unwatchable=next((name for name in names if name in _ELSEWHERE), None),
    )


def settings_of(argument: Argument) -> JsonObject:
    """What a `--settings` holds. Raises `UsageError`."""
    value = "".join(argument.values)
    try:
        settings = json.loads(value if value.lstrip().startswith("{") else Path(value).read_bytes())
    except OSError as error:
        raise UsageError(f"--settings {value}: cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        raise UsageError("Claude Code's --settings takes a JSON object, or a file that holds one.")
    return settings


def _denied(argument: Argument) -> list[str]:
    rules = re.findall(r"[^\s,()]+(?:\((?:[^()]|\([^()]*\))*\))?", " ".join(argument.values))
    match argument.flag:
        case "--disallowedTools" | "--disallowed-tools":
            return rules
        case "--tools" if "default" not in rules:
            named = {"Edit" if rule == "Write" else rule for rule in rules}
            return [tool for tool in _ACTING if tool not in named]
        case "--restricted":
            return ["Bash", "WebFetch"]
        case "--settings":
            match settings_of(argument):
                case {"permissions": {"deny": list(denied)}}:
                    return list(map(str, denied))
    return []
