"""list_dir, glob and grep. None of them shows a file that the policy hides."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Literal

import anyio
from anyio.to_thread import run_sync
from pydantic import Field

from veil.core.errors import ToolError
from veil.core.tokens import width
from veil.core.tools import ToolContext
from veil.settings.places import repository_of
from veil.tools.disk import explained, is_hidden, locate, readable, shown
from veil.tools.function import Arguments, tool
from veil.tools.ripgrep import LARGE_BYTES, LEAVE_LARGE, Folded, ripgrep

PAGE_ENTRIES = 200
PAGE_CHARACTERS = 30_000
LINE_BYTES = 500

_MARGIN = 300
"""Read on both sides of an excerpt, so that a key at its edge is recognised."""
_HIT = re.compile(rb"([^\0]+)\0(\d+)(?::(\d+):|-)(\d+)([:-])(.*)", re.DOTALL)
_CUT = re.compile(rb" \[\.\.\. (omitted end of long line|\d+ more match(es)?)\]$")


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

    with explained(arguments.path, context):
        listed = await anyio.to_thread.run_sync(entries)
    return (
        _page(listed, arguments.offset, PAGE_ENTRIES, f"{len(listed):,} entries", context)
        or "The folder is empty."
    )


def _described(entry: os.DirEntry[str]) -> str:
    if entry.is_symlink():
        return f"{entry.name} -> {Path(entry).readlink()}"
    return f"{entry.name}/" if entry.is_dir() else entry.name


@tool(Glob, "read", subject="path", parallel=True)
async def glob(arguments: Glob, context: ToolContext) -> str:
    """Find files by name under `path`, leaving out what .gitignore does.

    A pattern with no slash, such as *.py, matches at any depth. src/**/*.{ts,tsx} starts at `path`.
    """
    with explained(arguments.path, context):
        start = _start(arguments.path, context)
        matches = await run_sync(_matcher, arguments.pattern, start)
        listed = await ripgrep(["--files", *_walk(start, arguments.include_ignored)], context)
    names = filter(matches, os.fsdecode(listed.output).split("\0")[:-1])
    found = await anyio.to_thread.run_sync(_visible, names, context)
    page = _page(list(found.values()), arguments.offset, PAGE_ENTRIES, f"{len(found):,} files", context)
    return page or "No files match. Files that .gitignore names are left out."


@tool(Grep, "read", subject="path", parallel=True)
async def grep(arguments: Grep, context: ToolContext) -> str:
    """Search the contents of files for a regular expression, in ripgrep's syntax.

    Gives path:line:text. Leaves out binary files and what .gitignore does.
    """
    query = ["--with-filename", "--crlf", "--engine=auto", f"--regexp={arguments.pattern}"]
    query += ["--ignore-case"] if arguments.ignore_case else []
    with explained(arguments.path, context):
        # Counting first uses every core, and settles the order and what is hidden before any line is read.
        counts, large = await _count(query, arguments, context)
        found = await anyio.to_thread.run_sync(_visible, counts, context)
        note = ""
        if large and arguments.multiline:
            note = f"\n[In files over {LARGE_BYTES >> 20} MiB, no match that spans lines is found.]"
        if not found:
            return f"No matches.{note}"
        if arguments.output_mode == "content":
            visible = {name: counts[name] for name in found}
            lines = await _matching_lines(query, visible, large, arguments, context)
        elif arguments.output_mode == "count":
            lines = [f"{short}:{counts[name]}" for name, short in found.items()]
        else:
            lines = list(found.values())
    total = f"{sum(counts[name] for name in found):,} matching lines in {len(found):,} files"
    return _page(lines, arguments.offset, arguments.limit, total, context) + note


def _spanning(arguments: Grep) -> list[str]:
    """These make ripgrep hold a whole file in memory."""
    return ["--multiline", "--multiline-dotall"] if arguments.multiline else []


async def _count(query: list[str], arguments: Grep, context: ToolContext) -> tuple[dict[str, int], list[str]]:
    """The matching lines of each file that has any, and the large files that were searched."""
    start = _start(arguments.path, context)
    matches = await run_sync(_matcher, arguments.glob or "*", start)
    counted, large = b"", [str(start)]
    if start.is_dir() or start.stat().st_size <= LARGE_BYTES:
        options = [*query, *_spanning(arguments), "--count", *LEAVE_LARGE]
        counted, large = await ripgrep([*options, *_walk(start, arguments.include_ignored)], context)
    pairs = re.findall(r"([^\0]+)\0(\d+)\r?\n", os.fsdecode(counted))
    counts = {name: int(count) for name, count in pairs if matches(name)}
    large = [name for name in large if matches(name) and not context.hidden(Path(name))]
    for name in large:
        printed = await ripgrep([*query, "--count", "--no-filename", "-"], context, stdin=Folded(name))
        if count := int(printed.output or 0):
            counts[name] = count
    return counts, large


async def _matching_lines(
    query: list[str], counts: dict[str, int], large: list[str], arguments: Grep, context: ToolContext
) -> list[str]:
    """At least one line more than the page needs, if there are that many."""
    wanted = missing = arguments.offset + arguments.limit
    files = []
    for name, count in counts.items():
        files.append(name)
        if (missing := missing - count) < 0:
            break
    query = [*query, "--threads=1", "--null", "--line-number", "--column", "--byte-offset", "--no-heading"]
    query += [f"--context={arguments.context}", f"--max-columns={LINE_BYTES}", "--max-columns-preview"]
    lines: list[str] = []
    for big, names in groupby(files, lambda name: name if name in large else None):
        folded = Folded(big) if big else None
        sources = ["-"] if big else [*_spanning(arguments), "--", *names]
        printed = await ripgrep([*query, *sources], context, lines=wanted, stdin=folded)
        for line in re.split(rb"\r?\n", printed.output)[:-1][: wanted + 1 - len(lines)]:
            lines.append(_hit(line, big, folded, context))
    return lines


def _hit(printed: bytes, name: str | None, folded: Folded | None, context: ToolContext) -> str:
    """As path:line:text. Of a long line, it is the part around the match."""
    if not (hit := _HIT.fullmatch(printed)):
        return printed.decode(errors="replace")
    path, number, offset = Path(name or os.fsdecode(hit[1])), int(hit[2]), int(hit[4])
    if folded:
        number, offset = folded.unfold(number, offset)
    text, mark = hit[6].decode(errors="replace"), hit[5].decode()
    if _CUT.search(hit[6]):
        text = _excerpt(path, offset, int(hit[3] or 1) - 1, context) or text
    short = shown(path, context)
    return f"{'./-' if short == '-' else short}{mark}{number}{mark}{text}"


def _excerpt(path: Path, line_start: int, column: int, context: ToolContext) -> str | None:
    skipped = max(column - LINE_BYTES // 3 - _MARGIN, 0)
    with suppress(OSError), path.open("rb") as file:
        bom = 3 if file.read(3) == b"\xef\xbb\xbf" else 0  # which ripgrep does not count
        file.seek(bom + line_start + skipped)
        data = file.readline(LINE_BYTES + 2 * _MARGIN).rstrip(b"\r\n")
        if b"\0" not in data:
            before = len(context.redact(data[: column - skipped].decode(errors="ignore")))
            text, start = context.redact(data.decode(errors="ignore")), max(before - LINE_BYTES // 3, 0)
            return f"{'…' * bool(skipped or start)}{text[start : start + LINE_BYTES]}… [line cut]"
    return None


def _start(path: str, context: ToolContext) -> Path:
    start = Path(os.path.realpath(locate(path, context), strict=True))
    if not (start.is_dir() or start.is_file()):
        raise ToolError(f"{path} is a pipe, socket or device, not a file or folder.")
    return start


def _walk(start: Path, include_ignored: bool) -> list[str]:
    options = ["--no-ignore"] if include_ignored else []
    # Inside a repository, this would also obey a .gitignore above it, such as a `*` in the home folder.
    if repository_of(start) is None:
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
        # Brackets are a class of characters, or part of a name such as `app/[id]`.
        readings = {pattern, re.sub(r"(?<!\\)[][]", r"\\\g<0>", pattern)}
        flags |= 0 if "/" in pattern else wc.MATCHBASE
        compiled = [wc.compile(reading.removeprefix("./"), flags=flags) for reading in readings]
    except Exception as error:  # noqa: BLE001 (wcmatch's class for too many alternatives is private)
        raise ToolError(f"The glob cannot be used: {error}.") from None
    combine = all if pattern.startswith("!") else any
    return lambda name: combine(each.match(name.removeprefix(prefix)) for each in compiled)


def _visible(names: Iterable[str], context: ToolContext) -> dict[str, str]:
    """How to show each name, in order. ripgrep follows no symlink, so the names are resolved already."""
    paths = ((name, Path(name)) for name in sorted(names))
    return {name: shown(path, context) for name, path in paths if not context.hidden(path)}


def _page(lines: Sequence[str], offset: int, limit: int, total: str, context: ToolContext) -> str:
    if lines and offset >= len(lines):
        raise ToolError(f"offset={offset} is past the end: {total} in all.")
    page: list[str] = []
    room = context.room(PAGE_CHARACTERS)
    for line in lines[offset:]:
        room -= width(line) + 1
        if len(page) == limit or (page and room < 0):
            page.append(f"[{total} in all. Continue with offset={offset + len(page)}.]")
            break
        page.append(line)
    return "\n".join(page)
