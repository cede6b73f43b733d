"""read_file: a page of numbered lines, or an image."""

from typing import BinaryIO

import anyio
from pydantic import Field

from veil.core.errors import ToolError
from veil.core.tools import Output, ToolContext
from veil.tools import images
from veil.tools.disk import explained, locate, open_regular
from veil.tools.function import Arguments, tool

PAGE_LINES = 2000
PAGE_CHARACTERS = 48_000
LINE_BYTES = 4000

_BLOCK = 1 << 18


class Read(Arguments):
    path: str
    offset: int | None = Field(None, ge=0, description="The first line to show, counted from 1.")
    limit: int | None = Field(None, ge=1, description="How many lines to show.")


@tool(Read, "read", subject="path", parallel=True)
async def read_file(arguments: Read, context: ToolContext) -> Output:
    """Read a text file, up to 2000 lines at a time, or look at a PNG, JPEG, GIF or WebP image.

    Each line comes after its number and a tab, which are not part of the file.
    """
    with explained(arguments.path):
        file, size = open_regular(locate(arguments.path, context))
        with file:
            if size <= _BLOCK:  # handing it to a thread would cost more than reading it
                return _read(file, size, arguments)
            return await anyio.to_thread.run_sync(_read, file, size, arguments, abandon_on_cancel=True)


def _read(file: BinaryIO, size: int, arguments: Read) -> Output:
    start = file.read(4096)
    file.seek(0)
    if images.media_type(start):
        picture = images.encode(file.read(images.IMAGE_BYTES + 1))
        return Output(f"{arguments.path} ({picture.media_type}, {size:,} bytes)", images=(picture,))
    if b"\0" in start:
        raise ToolError(
            f"{arguments.path} ({size:,} bytes) holds NUL bytes, so it is binary or UTF-16, not UTF-8 text. "
            "Convert or inspect it with bash (file, iconv, pdftotext, xxd)."
        )
    if not start:
        return Output("[The file is empty.]")
    return Output(_page(file, arguments.offset or 1, min(arguments.limit or PAGE_LINES, PAGE_LINES)))


def _page(file: BinaryIO, first: int, limit: int) -> str:
    _skip(file, first - 1)
    lines: list[str] = []
    room = PAGE_CHARACTERS
    while raw := file.readline(LINE_BYTES):
        number = first + len(lines)
        if len(lines) == limit or room <= 0:
            lines.append(f"[The file goes on. Continue with offset={number}.]")
            break
        text = raw.decode("utf-8-sig" if number == 1 else "utf-8", "replace")
        text = text.removesuffix("\n").removesuffix("\r")
        if not raw.endswith(b"\n") and file.readline(3).rstrip(b"\r\n") != b"":
            file.seek(-1, 1)
            _skip(file, 1)
            text += f" [line cut at {LINE_BYTES} bytes]"
        lines.append(f"{number}\t{text}")
        room -= len(lines[-1]) + 1
    if not lines:
        raise ToolError(f"The file ends before line {first}.")
    return "\n".join(lines)


def _skip(file: BinaryIO, lines: int) -> None:
    """Move past this many line ends, in constant memory."""
    while lines and (block := file.read(_BLOCK if lines > 1 else 4096)):
        if (found := block.count(b"\n")) >= lines:
            file.seek(-len(block.split(b"\n", lines)[-1]), 1)
            return
        lines -= found
