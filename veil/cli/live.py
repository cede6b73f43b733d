"""The last line of a terminal, which is written over until it is cleared."""

import os
from contextlib import suppress
from typing import TextIO

from veil.cli.output import Style, paint, write
from veil.core.wording import one_line

_CLEAR = "\r\x1b[K"


class LiveLine:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._shown = False

    def show(self, text: str, style: Style | None = None) -> None:
        with suppress(OSError):  # the terminal has closed
            columns = os.get_terminal_size(self._stream.fileno()).columns or 80
            self._shown = True
            write(self._stream, _CLEAR + paint(one_line(text, max(2, columns - 1)), style, self._stream))

    def clear(self) -> None:
        if self._shown:
            self._shown = False
            write(self._stream, _CLEAR)
