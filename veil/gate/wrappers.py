"""Programs that run other programs, and the commands that may hide in their arguments."""

# ruff: noqa: SIM905

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple


class Word(NamedTuple):
    text: str
    known: bool = True
    """False if the shell computes it. `text` is then how it was written."""
    is_glob: bool = False


Words = tuple[Word, ...]


class Command(NamedTuple):
    words: Words
    depth: int = 0
    """Above zero, it is part of a script that another command hands to a shell."""
    assignments: Words = ()
    """The `NAME=value` words before it, apart from those that change nothing of note."""

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)


_WRAPPERS = frozenset(
    """builtin busybox caffeinate chroot chrt command coproc doas env exec flock ionice ltrace nice nohup npx
    parallel setsid stdbuf strace sudo taskset time timeout unbuffer unshare uvx watch xargs""".split()
)
RUNNERS = frozenset({"uv run", "poetry run", "pipenv run", "pdm run", "bundle exec", "npm exec", "pnpm exec"})
_FEEDERS = frozenset({"xargs", "parallel"})
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "ash", "fish", "su"})
_FIND_ACTIONS = frozenset({"-exec", "-execdir", "-ok", "-okdir"})
_GIT_OPTIONS_WITH_VALUE = frozenset({"-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env"})
_INPUT = Word("…", known=False)
_MOST_SPELLINGS = 32


def program(words: Words) -> str:
    return words[0].text.rpartition("/")[2]


def spellings(words: Words) -> list[Words]:
    """The command, and every command that it may stand for. Restrictions apply to all of them."""
    found = [words]
    for spelling in found:
        for inner in _unwrap(spelling):
            if inner and inner not in found:
                found.append(inner)
            if len(found) > _MOST_SPELLINGS:
                return [*found, (_INPUT,)]
    return found


def _unwrap(words: Words) -> Iterator[Words]:
    name, rest = program(words), words[1:]
    if name != words[0].text:
        yield (words[0]._replace(text=name), *rest)
    elif name in _WRAPPERS:
        if not (name == "command" and rest and rest[0].text in ("-v", "-V")):
            yield from _operands(
                rest, (_INPUT,) if name in _FEEDERS else (), skip=name in ("flock", "chroot")
            )
    elif rest and f"{name} {rest[0].text}" in RUNNERS:
        yield from _operands(rest[1:], ())
    elif name == "find":
        yield from find_actions(words)
    elif name == "git" and rest and rest[0].text.startswith("-"):
        yield (words[0], *rest[2 if rest[0].text in _GIT_OPTIONS_WITH_VALUE else 1 :])


def find_actions(words: Words) -> Iterator[Words]:
    """The commands that `find` runs on what it finds. Any other program has none."""
    action: list[Word] | None = None
    for word in (*words, Word(";")) if program(words) == "find" else ():
        if action is None:
            action = [] if word.text in _FIND_ACTIONS else None
        elif action and (word.text == ";" or (word.text == "+" and action[-1] is _INPUT)):
            yield tuple(action)
            action = None
        else:
            action.append(_INPUT if word.text == "{}" else word)


def _operands(words: Words, added: Words, *, skip: bool = False) -> Iterator[Words]:
    """Each place where the wrapped command may start. Which options take a value is not known."""
    after_option = False
    for index, word in enumerate(words):
        if re.match(r"-|\w+=|[\d.]+[smhd]?$", word.text):
            after_option = word.text.startswith("-") and "=" not in word.text
            continue
        yield words[index:] + added
        if not after_option:
            if not skip:
                return
            skip = False
        after_option = False


def inner_scripts(words: Words) -> Iterator[str | None]:
    """The shell code that a command is given as text. None stands for code that cannot be seen."""
    for spelling in spellings(words):
        name, rest = spelling[0].text, spelling[1:]
        if name in ("eval", "watch"):
            code = [word for word in rest if name == "eval" or not re.match(r"-|[\d.]+$", word.text)]
            yield " ".join(word.text for word in code) if all(word.known for word in code) else None
        elif name in ("trap", "alias"):
            yield from (re.sub(r"^\w+=", "", word.text) if word.known else None for word in rest)
        elif name in _SHELLS:
            yield from _shell_scripts(rest)
        elif name in ("source", ".") and rest and (not rest[0].known or rest[0].text.startswith("/dev/")):
            yield None
        elif name in ("env", "flock"):
            for flag, value in pairwise(rest):
                if flag.text in ("-S", "--split-string", "-c") and " " in value.text:
                    yield value.text if value.known else None


def _shell_scripts(arguments: Words) -> Iterator[str | None]:
    flags = [word.text for word in arguments if word.text.startswith("-")]
    operands = [
        word
        for before, word in zip((Word(""), *arguments), arguments, strict=False)
        if not word.text.startswith(("-", "+")) and not re.fullmatch(r"[-+][a-z]*[oO]", before.text)
    ]
    if any(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", flag) for flag in flags):
        yield from (word.text if word.known else None for word in operands[:1])
        yield from (word.text for word in operands[1:] if word.known and " " in word.text)
    elif flags in (["--version"], ["--help"]):
        return
    elif "-s" in flags or not operands or not operands[0].known or operands[0].text.startswith("/dev/"):
        yield None
