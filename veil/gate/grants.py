"""The rule that an approval offers for a command: wide enough to be useful, and no licence for anything."""

# ruff: noqa: SIM905

import re
import shlex
from collections.abc import Sequence

from veil.gate.wrappers import RUNNERS, Command, Word

_CHECKERS = frozenset(
    """black eslint flake8 isort jest mkdir mocha mypy phpunit prettier pylint pyright pytest rspec rubocop
    shellcheck tox tsc vitest""".split()
)
"""Offered with any arguments."""
_WITH_SUBCOMMANDS = frozenset(
    """brew bun bundle cargo composer deno docker dotnet flask gh git go gradle gradlew just make mix mvn npm
    pdm pip pip3 pnpm poetry rails rake ruff swift uv yarn""".split()
)
_GROUPS = re.compile(
    r"(bun|npm|pnpm|yarn) run|deno task|docker (compose|container|image|network|volume)|gh \w+|uv (pip|tool)"
)
"""Subcommands that have subcommands."""
_RUNS_ANYTHING = re.compile(
    r"\S+ (dlx|eval|exec|run|x)|docker \w+ (exec|run)|uv tool run|gh api \S+|git (bisect|config|submodule)"
)
_INTERPRETER = re.compile(r"(ba|z)?sh|python[\d.]*|node|ruby|perl|php")
_NAME = re.compile(r"[A-Za-z_][\w:.-]*")


def wide(command: Command) -> str | None:
    """None if only the command as it stands can be offered."""
    if (count := _fixed(command.words)) is None:
        return None
    start = [*command.assignments, *command.words[:count]]
    if not all(word.known and re.fullmatch(r"[\w./:=,@+-]+", word.text) for word in start):
        return None
    return f"bash({' '.join(word.text for word in start)} *)"


def exact(command: Command) -> str:
    quoted = (
        shlex.quote(word.text) if word.known and re.search(r"""[\s*$'"\\]|^$""", word.text) else word.text
        for word in (*command.assignments, *command.words)
    )
    return f"bash({' '.join(quoted)})"


def _fixed(words: Sequence[Word]) -> int | None:
    """How many of the first words say what the command does."""
    path, first, second = [*(word.text for word in words[:3]), "", ""][:3]
    name = path.rpartition("/")[2]
    if name == "npx" or f"{name} {first}" in RUNNERS:
        skipped = 1 if name == "npx" else 2
        inner = _fixed(words[skipped:]) if words[skipped:] and len(words) < 100 else None
        return inner and skipped + inner
    if _INTERPRETER.fullmatch(name):
        if first == "-m":
            return 3 if second in _CHECKERS or second in ("unittest", "http.server") else None
        return 2 if re.fullmatch(r"[\w.][\w./-]*\.\w+", first) else None
    if name in _WITH_SUBCOMMANDS:
        count = 3 if _GROUPS.fullmatch(f"{name} {first}") else 2
        names = [first, second][: count - 1]
        named = all(map(_NAME.fullmatch, names))
        runs_project = f"{name} {first}" in ("cargo run", "dotnet run", "flask run", "swift run")
        return (
            count
            if named and (runs_project or not _RUNS_ANYTHING.fullmatch(" ".join([name, *names])))
            else None
        )
    return 1 if name in _CHECKERS or re.fullmatch(r"\./[\w/-]+(\.(sh|py))?", path) else None
