"""read_file: a page of numbered lines, a notebook's cells, a PDF's text, or an image."""

import io
import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO

import anyio
from pydantic import Field

from veil.core import images
from veil.core.errors import ToolError
from veil.core.tokens import fitting, width
from veil.core.tools import Output, ToolContext
from veil.tools.disk import FILE_BYTES, explained, locate, open_regular
from veil.tools.function import Arguments, tool
from veil.tools.notebooks import Notebook

PAGE_LINES = 2000
PAGE_CHARACTERS = 48_000
LINE_BYTES = 4000
PDF_PAGES = 50
PDF_BYTES = 256 << 20
"""pypdf searches all of a damaged one."""

_BLOCK = 1 << 18
_LONGEST_KEY = 1000


class Read(Arguments):
    path: str
    offset: int | None = Field(None, ge=0, description="The first line to show, or page of a PDF, from 1.")
    limit: int | None = Field(None, ge=1, description="How many to show. With 1, a long line is cut later.")


@tool(Read, "read", subject="path", parallel=True)
async def read_file(arguments: Read, context: ToolContext) -> Output:
    """Read a text file, up to 2000 lines at a time, a notebook or a PDF, or look at an image.

    Each line comes after its number and a tab, which are not part of the file.
    """
    with explained(arguments.path, context):
        file, size = open_regular(locate(arguments.path, context))
        with file:
            start = file.read(4096)
            file.seek(0)
            if images.media_type(start):
                read = partial(_image, file, size, arguments)
            elif start.startswith(b"%PDF-"):
                if size > PDF_BYTES:
                    raise ToolError(
                        f"{arguments.path} is over {PDF_BYTES >> 20} MiB. Get its text with bash (pdftotext)."
                    )
                read = partial(_pdf, file, arguments, context)
            elif b"\0" in start:
                raise ToolError(
                    f"{arguments.path} ({size:,} bytes) holds NUL bytes, so it is binary or UTF-16, "
                    "not UTF-8 text. Convert or inspect it with bash (file, iconv, xxd)."
                )
            elif not start:
                return Output("[The file is empty.]")
            else:
                read = partial(_text, file, size, arguments, context)
                if size <= _BLOCK:  # handing it to a thread would cost more than reading it
                    return read()
            return await anyio.to_thread.run_sync(read, abandon_on_cancel=True)


def _image(file: BinaryIO, size: int, arguments: Read) -> Output:
    picture = images.encode(file.read(images.IMAGE_BYTES + 1))
    return Output(f"{arguments.path} ({picture.media_type}, {size:,} bytes)", images=(picture,))


def _text(file: BinaryIO, size: int, arguments: Read, context: ToolContext) -> Output:
    if arguments.path.lower().endswith(".ipynb") and size <= FILE_BYTES:
        with suppress(ValueError):  # a damaged one is shown as it is, so that it can be mended
            file = io.BytesIO(Notebook(file.read().decode()).shown().encode(errors="replace"))
        file.seek(0)
    first, limit = arguments.offset or 1, min(arguments.limit or PAGE_LINES, PAGE_LINES)
    room = context.room(PAGE_CHARACTERS)
    _skip(file, first - 1)
    lines: list[str] = []
    for number, text in enumerate(
        _lines(file, room if limit == 1 else min(room, LINE_BYTES), context), first
    ):
        line = f"{number}\t{text.removeprefix(chr(0xFEFF)) if number == 1 else text}"
        room -= width(line) + 1
        if len(lines) == limit or (lines and room < 0):
            lines.append(f"[The file goes on. Continue with offset={number}.]")
            break
        lines.append(line)
    if not lines:
        raise ToolError(f"The file ends before line {first}.")
    return Output("\n".join(lines))


def _lines(file: BinaryIO, longest: int, context: ToolContext) -> Iterator[str]:
    while raw := file.readline(longest + _LONGEST_KEY):
        if not raw.endswith(b"\n"):
            _skip(file, 1)
        raw = raw.removesuffix(b"\n").removesuffix(b"\r")
        if len(raw) <= longest:
            yield raw.decode(errors="replace")
        else:  # redacted first, as half a key would not be recognised
            start = context.redact(raw.decode(errors="replace")).encode()[:longest]
            yield f"{start.decode(errors='ignore')} [line cut at {longest} bytes]"


def _skip(file: BinaryIO, lines: int) -> None:
    """Move past this many line ends, in constant memory."""
    while lines and (block := file.read(_BLOCK if lines > 1 else 4096)):
        if (found := block.count(b"\n")) >= lines:
            file.seek(-len(block.split(b"\n", lines)[-1]), 1)
            return
        lines -= found


def _pdf(file: BinaryIO, arguments: Read, context: ToolContext) -> Output:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it would report each flaw on the user's screen
    first, room = arguments.offset or 1, context.room(PAGE_CHARACTERS)
    shown: list[str] = []
    try:
        pages = pypdf.PdfReader(file).pages
        total = len(pages)
        for number in range(first, min(total + 1, first + min(arguments.limit or PDF_PAGES, PDF_PAGES))):
            text = pages[number - 1].extract_text().strip() or "[It has no text. It may be a scan.]"
            page = f"[Page {number} of {total}]\n{context.redact(text)}"
            if shown and width(page) > room:
                break
            shown.append(
                page if width(page) <= room else f"{page[: fitting(page, room)]}\n[The page is cut here.]"
            )
            room -= width(page) + 1
    except pypdf.errors.FileNotDecryptedError:
        raise ToolError(f"{arguments.path} needs a password. Ask the user for a copy without one.") from None
    except Exception as error:  # noqa: BLE001 (a damaged file can raise anything in pypdf)
        raise ToolError(f"{arguments.path} cannot be read as a PDF: {str(error).rstrip('.')}.") from None
    if not shown:
        raise ToolError(f"The PDF ends before page {first}: it has {total}.")
    if first + len(shown) <= total:
        shown.append(f"[The PDF goes on. Continue with offset={first + len(shown)}.]")
    return Output("\n".join(shown).encode(errors="replace").decode())
