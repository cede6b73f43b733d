"""list_dir, glob and grep. None of them shows a file that the policy hides."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal

import anyio
from pydantic import Field

from veil.core.errors import ToolError
from veil.core.tools import ToolContext
from veil.tools.disk import explained, is_hidden, locate, readable, shown
from veil.tools.function import Arguments, tool
from veil.tools.ripgrep import ripgrep

PAGE_ENTRIES = 200
PAGE_CHARACTERS = 30_000
LINE_BYTES = 500


class Listing(Arguments):
    path: str = "."
    offset: int = Field(0, ge=0, description="How many entries to skip.")


class Glob(Listing):
    pattern: str = Field(min_length=1, max_length=1000)
    include_ignored: bool = False


class Grep(Arguments):
    pattern: str = Field(min_length=1, max_length=10_000)
    path: str = Field(".", description="A folder or a file.")
    glob: str | None = Field(None, max_length=1000, description="Only files like this, such as *.{ts,tsx}.")
    output_mode: Literal["content", "files_with_matches", "count"] = "content"
    ignore_case: bool = False
    include_ignored: bool = False
    multiline: bool = Field(False, description="Let the pattern span lines.")
    context: int = Field(0, ge=0, le=100, description="Lines to show around each match.")
    limit: int = Field(PAGE_ENTRIES, ge=1, le=1000, description="Lines of output.")
    offset: int = Field(0, ge=0, le=5000, description="How many lines of output to skip.")


@tool(Listing, "read", subject="path", parallel=True)
async def list_dir(arguments: Listing, context: ToolContext) -> str:
    """List what one folder holds, including what git ignores. Folders end in a slash."""

    def entries() -> list[str]:
        with os.scandir(_start(arguments.path, context)) as found:
            visible = [entry for entry in found if not is_hidden(Path(entry), context)]
        return [readable(_described(entry)) for entry in sorted(visible, key=lambda entry: entry.name)]

    with explained(arguments.path):
        listed = await anyio.to_thread.run_sync(entries)
    return _page(listed, arguments.offset, PAGE_ENTRIES, f"{len(listed):,} entries") or "The folder is empty."


def _described(entry: os.DirEntry[str]) -> str:
    if entry.is_symlink():
        return f"{entry.name} -> {Path(entry).readlink()}"
    return f"{entry.name}/" if entry.is_dir() else entry.name


@tool(Glob, "read", subject="path", parallel=True)
async def glob(arguments: Glob, context: ToolContext) -> str:
    """Find files by name under `path`, leaving out what .gitignore does.

    A pattern with no slash, such as *.py, matches at any depth. src/**/*.{ts,tsx} starts at `path`.
    """
    with explained(arguments.path):
        start = _start(arguments.path, context)
        matches = _matcher(arguments.pattern, start)
        listed = await ripgrep(["--files", *_walk(start, arguments.include_ignored)], context)
    names = filter(matches, os.fsdecode(listed).split("\0")[:-1])
    found = await anyio.to_thread.run_sync(_visible, names, context)
    page = _page(list(found.values()), arguments.offset, PAGE_ENTRIES, f"{len(found):,} files")
    return page or "No files match. Files that .gitignore names are left out."


@tool(Grep, "read", subject="path", parallel=True)
async def grep(arguments: Grep, context: ToolContext) -> str:
    """Search the contents of files for a regular expression, in ripgrep's syntax.

    Gives path:line:text. Leaves out binary files and what .gitignore does.
    """
    query = ["--with-filename", "--crlf", "--engine=auto", f"--regexp={arguments.pattern}"]
    query += ["--ignore-case"] if arguments.ignore_case else []
    query += ["--multiline", "--multiline-dotall"] if arguments.multiline else []
    with explained(arguments.path):
        # Counting first uses every core, and settles the order and what is hidden before any line is read.
        counts = await _count(query, arguments, context)
        found = await anyio.to_thread.run_sync(_visible, counts, context)
        if not found:
            return "No matches."
        if arguments.output_mode == "content":
            lines = await _matching_lines(query, {name: counts[name] for name in found}, arguments, context)
        elif arguments.output_mode == "count":
            lines = [f"{short}:{counts[name]}" for name, short in found.items()]
        else:
            lines = list(found.values())
    total = f"{sum(counts[name] for name in found):,} matching lines in {len(found):,} files"
    return _page(lines, arguments.offset, arguments.limit, total)


async def _count(query: list[str], arguments: Grep, context: ToolContext) -> dict[str, int]:
    start = _start(arguments.path, context)
    matches = _matcher(arguments.glob or "*", start)
    counted = await ripgrep([*query, "--count", *_walk(start, arguments.include_ignored)], context)
    pairs = re.findall(r"([^\0]+)\0(\d+)\r?\n", os.fsdecode(counted))
    return {name: int(count) for name, count in pairs if matches(name)}


async def _matching_lines(
    query: list[str], counts: dict[str, int], arguments: Grep, context: ToolContext
) -> list[str]:
    """At least one line more than the page needs, if there are that many."""
    wanted, files = arguments.offset + arguments.limit, []
    for name, count in counts.items():
        files.append(name.removeprefix(f"{context.cwd}/"))
        if (wanted := wanted - count) < 0:
            break
    layout = ["--threads=1", "--line-number", "--no-heading", f"--context={arguments.context}"]
    layout += [f"--max-columns={LINE_BYTES}", "--max-columns-preview"]
    files = ["./-" if name == "-" else name for name in files]  # a lone dash would mean standard input
    printed = await ripgrep(
        [*query, *layout, "--", *files], context, lines=arguments.offset + arguments.limit
    )
    return re.split(r"\r?\n", printed.decode(errors="replace"))[:-1]


def _start(path: str, context: ToolContext) -> Path:
    start = Path(os.path.realpath(locate(path, context), strict=True))
    if not (start.is_dir() or start.is_file()):
        raise ToolError(f"{path} is a pipe, socket or device, not a file or folder.")
    return start


def _walk(start: Path, include_ignored: bool) -> list[str]:
    options = ["--no-ignore"] if include_ignored else []
    # Inside a repository, this would also obey a .gitignore above it, such as a `*` in the home folder.
    if not any((folder / ".git").exists() for folder in (start, *start.parents)):
        options.append("--no-require-git")
    return [*options, "--null", "--", str(start)]


def _matcher(pattern: str, start: Path) -> Callable[[str], bool]:
    """A test for absolute names under `start`. ripgrep's own --glob would override .gitignore."""
    from wcmatch import glob as wc

    prefix = os.path.join(start if start.is_dir() else start.parent, "")  # noqa: PTH118 (ends in one slash)
    pattern = f"./{pattern.removeprefix(prefix)}" if pattern.startswith(prefix) else pattern
    if pattern.startswith(("/", "../", "~/")):
        raise ToolError(
            f"{pattern} leads out of the folder. Put the folder in `path`, and the rest in the pattern."
        )
    flags = wc.GLOBSTAR | wc.BRACE | wc.DOTGLOB | wc.NEGATE | wc.NEGATEALL
    try:
        compiled = wc.compile(
            pattern.removeprefix("./"), flags=flags if "/" in pattern else flags | wc.MATCHBASE
        )
    except Exception as error:  # noqa: BLE001 (wcmatch's class for too many alternatives is private)
        raise ToolError(f"The glob cannot be used: {error}.") from None
    return lambda name: compiled.match(name.removeprefix(prefix))


def _visible(names: Iterable[str], context: ToolContext) -> dict[str, str]:
    """How to show each name, in order. ripgrep follows no symlink, so the names are resolved already."""
    paths = ((name, Path(name)) for name in sorted(names))
    return {name: shown(path, context) for name, path in paths if not context.hidden(path)}


def _page(lines: Sequence[str], offset: int, limit: int, total: str) -> str:
    if lines and offset >= len(lines):
        raise ToolError(f"offset={offset} is past the end: {total} in all.")
    page: list[str] = []
    room = PAGE_CHARACTERS
    for line in lines[offset:]:
        if len(page) == limit or room <= 0:
            page.append(f"[{total} in all. Continue with offset={offset + len(page)}.]")
            break
        page.append(line)
        room -= len(line) + 1
    return "\n".join(page)
