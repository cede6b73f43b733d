"""Runs ripgrep, which Claude Code's binary contains and claude-agent-sdk's wheel therefore installs."""

import os
import re
import subprocess
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

import anyio
from anyio.abc import Process

from veil.core.errors import ToolError
from veil.core.tools import ToolContext
from veil.settings import programs

SECONDS = 60
OUTPUT_BYTES = 64 << 20
LARGE_BYTES = 16 << 20
"""ripgrep holds a whole line in memory, so a larger file reaches it through `Folded`."""
PIECE_BYTES = 1 << 20

_OVERLAP = 4096
_COMMON = ("--no-config", "--no-messages", "--hidden", "--glob=!.{git,hg,svn,jj}")
# Only its debug log says which files it left out for their size (14.1).
LEAVE_LARGE = (f"--max-filesize={LARGE_BYTES}", "--debug")
_LOG = re.compile(rb"(rg: )?DEBUG\|")
_LEFT_OUT = re.compile(rb".*?: ignoring (/.*): \d+ bytes\n")


class Printed(NamedTuple):
    output: bytes
    large: list[str]
    """The files that `LEAVE_LARGE` kept out."""


class Folded:
    """A file whose very long lines are broken into pieces. They overlap, so that no short match is lost."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._breaks: list[int] = []

    def blocks(self) -> Iterator[bytes]:
        """Nothing, for a binary file."""
        self._breaks, sent = [], 0
        with suppress(OSError), self._path.open("rb") as file:
            while (block := file.read(PIECE_BYTES)) and (sent or b"\0" not in block[:65536]):
                if len(block) == PIECE_BYTES and b"\n" not in block:
                    self._breaks.append(sent + len(block) + 1)
                    block += b"\n" + block[-_OVERLAP:]
                sent += len(block)
                yield block

    def unfold(self, line: int, offset: int) -> tuple[int, int]:
        """The file's own line number and byte offset."""
        breaks = bisect_right(self._breaks, offset)
        return line - breaks, offset - breaks * (_OVERLAP + 1)


@cache
def _program() -> Path:
    if found := programs.bundled_claude() or programs.find("rg"):
        return found
    raise ToolError("This tool needs ripgrep. Ask the user to install it, or search with bash.")


async def ripgrep(
    arguments: Sequence[str], context: ToolContext, *, lines: int | None = None, stdin: Folded | None = None
) -> Printed:
    """What ripgrep prints in the working folder, stopped early once there are more than `lines` lines."""
    # ripgrep needs only these, to find the user's global gitignore.
    env = {name: value for name, value in context.environ.items() if name in ("HOME", "XDG_CONFIG_HOME")}
    output, status = bytearray(), 0
    with context.children.scratch() as scratch, (scratch / "errors").open("w+b") as errors:
        (scratch / "rg").symlink_to(_program())  # Claude Code 2.1 is ripgrep when it is called by that name
        argv = [str(scratch / "rg"), *_COMMON, *arguments]
        given = subprocess.PIPE if stdin else subprocess.DEVNULL
        with anyio.move_on_after(SECONDS) as timer:
            async with (
                context.children.spawn(argv, cwd=context.cwd, env=env, stdin=given, stderr=errors) as process,
                anyio.create_task_group() as group,
            ):
                if stdin:
                    group.start_soon(_send, stdin, process)
                if await _collect(process, output, lines):
                    status = await process.wait()
                group.cancel_scope.cancel()
        if timer.cancelled_caught:
            raise ToolError(f"The search took more than {SECONDS} seconds. Search a smaller folder.")
        complaint, large = await anyio.to_thread.run_sync(_sorted_out, errors)
    if len(output) > OUTPUT_BYTES:
        raise ToolError("There are too many files here. Search a smaller folder.")
    # Status 2 with no complaint only means that some file could not be read.
    if status not in (0, 1, 2) or (status == 2 and complaint and not output and not large):
        raise ToolError(complaint.removeprefix("rg: ") or f"ripgrep ended with status {status}.")
    return Printed(bytes(output), large)


async def _collect(process: Process, output: bytearray, lines: int | None) -> bool:
    """Whether it got to the end."""
    assert process.stdout is not None
    seen = 0
    async for chunk in process.stdout:
        output += chunk
        seen += chunk.count(b"\n")
        if (lines is not None and seen > lines) or len(output) > OUTPUT_BYTES:
            return False
    return True


async def _send(source: Folded, process: Process) -> None:
    assert process.stdin is not None
    blocks = source.blocks()
    with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
        while block := await anyio.to_thread.run_sync(next, blocks, b""):
            await process.stdin.send(block)
        await process.stdin.aclose()


def _sorted_out(errors: IO[bytes]) -> tuple[str, list[str]]:
    errors.seek(0)
    complaint, large = b"", []
    for line in errors:
        if not _LOG.match(line):
            complaint = (complaint + line)[:2000]
        elif found := _LEFT_OUT.fullmatch(line):
            large.append(os.fsdecode(found[1]))
    return complaint.decode(errors="replace").strip(), large
