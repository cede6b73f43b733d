"""The user's own commands: the check that says when a task is done, and a worktree's set-up."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from veil.core.errors import ToolError
from veil.core.tools import ToolContext
from veil.tools.shell import run_once

MAX_SECONDS = 1800
_TESTS = re.compile(
    r"(^|[/._-])(tests?|specs?|testdata|conftest|pytest|tox|jest|vitest|snap)([/._-]|$)|[a-z](Tests?|Spec)\."
)
_PROGRAM = re.compile(r"(?:^|[;&|(\n])\s*(?:\w+=\S*\s+)*(?:(?:\w*sh|python[\d.]*|node)\s+)?([^\s;&|)]+)")
_NOT_STARTED = re.compile(r"^bash: (?:line \d+: )?(.*)\n\[Exit status 12[67]\]\Z", re.MULTILINE)
_RECIPES = {"make": "Makefile", "just": "justfile"} | dict.fromkeys(("npm", "pnpm", "yarn"), "package.json")


async def run_command(command: str, context: ToolContext) -> str | None:
    """None if it succeeds, else the two ends of its output and how it ended."""
    try:
        output = await run_once(command, MAX_SECONDS, context)
    except ToolError as error:
        return str(error)
    return output.text if output.is_error else None


def not_started(output: str) -> str | None:
    """Why bash could not start a program that the command names. A script's own errors have its name."""
    return found[1] if (found := _NOT_STARTED.search(output)) else None


def tests_among(paths: Iterable[str], command: str | None) -> tuple[str, ...]:
    """Those that look like tests or their set-up, and the scripts that the check runs."""
    programs = (PurePosixPath(word.strip("'\"")).name for word in _PROGRAM.findall(command or ""))
    scripts = {_RECIPES.get(program, program) for program in programs}
    return tuple(path for path in paths if _TESTS.search(path) or PurePosixPath(path).name in scripts)
