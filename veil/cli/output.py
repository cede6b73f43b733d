"""All that the commands print. Results go to stdout, the rest to stderr, and no text steers the terminal."""

import errno
import os
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TextIO

from veil.core.errors import VeilError
from veil.core.wording import one_line, printable

Style = Literal["bold", "dim", "red", "green", "yellow", "cyan"]

_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def paint(text: str, style: Style | None, stream: TextIO | None) -> str:
    """Printable, and styled if the stream is a terminal."""
    if style is None or not is_terminal(stream) or os.environ.get("NO_COLOR"):
        return printable(text)
    return f"\x1b[{_CODES[style]}m{printable(text)}\x1b[0m"


def write(stream: TextIO | None, text: str) -> bool:
    """Write text that is safe already. False if the reader has gone; what follows is then dropped."""
    if stream is None:
        return False
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if stream is sys.stdout and error.errno not in (errno.EPIPE, errno.EIO):  # EIO: the terminal closed
            raise VeilError(f"The output cannot be written: {error.strerror}.") from None
        return False
    return True


def out(text: str = "", style: Style | None = None) -> bool:
    return write(sys.stdout, paint(text, style, sys.stdout) + "\n")


def err(text: str = "", style: Style | None = None) -> None:
    write(sys.stderr, paint(text, style, sys.stderr) + "\n")


def out_json(value: Any, *, indent: int | None = 2) -> bool:
    from veil.core.encoding import dumps

    return write(sys.stdout, dumps(value, indent=indent) + "\n")


def out_table(headings: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "") -> None:
    """A heading that starts with `>` aligns its column to the right. With no rows, say `empty`."""
    cells = [[one_line("" if cell is None else str(cell), 120) for cell in row] for row in rows]
    if not cells:
        return err(empty)
    cells.insert(0, [heading.lstrip(">").upper() for heading in headings])
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def line(row: Sequence[str]) -> str:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        parts = zip(headings, row, gaps, strict=True)
        return "  ".join(gap + cell if name[:1] == ">" else cell + gap for name, cell, gap in parts).rstrip()

    out(line(cells[0]), "dim")
    out("\n".join(map(line, cells[1:])))
    return None


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))
