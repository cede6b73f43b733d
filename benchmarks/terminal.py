"""`veil chat`, or another program, in a pseudo-terminal."""

import os
import pty
import select
import termios
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from benchmarks.room import VEIL, Invalid, Room

PROMPT = ">"

_PATIENCE = 60
_STILL = 0.5
_WHERE_IS_THE_CURSOR = b"\x1b[6n"
_WHAT_TERMINAL = b"\x1b[c"


@dataclass(frozen=True, slots=True)
class Chat:
    pid: int
    _keyboard: int

    def type(self, keys: str) -> None:
        os.write(self._keyboard, keys.encode())

    def read_until(self, text: str) -> str:
        """What is drawn until `text` is. Raises `Invalid` if it never is."""
        drawn, wanted = bytearray(), text.encode()
        for piece in self._pieces(_PATIENCE):
            drawn += piece
            if wanted in drawn[-len(piece) - len(wanted) :]:
                return drawn.decode(errors="replace")
        raise Invalid(f"The chat never drew {text!r}. It ended with {bytes(drawn[-500:])!r}.")

    def settle(self) -> str:
        """What is drawn until the screen is still."""
        return b"".join(self._pieces(_STILL)).decode(errors="replace")

    def _pieces(self, silence: float) -> Iterator[bytes]:
        with suppress(OSError):  # the chat has ended
            while select.select([self._keyboard], [], [], silence)[0]:
                if not (piece := os.read(self._keyboard, 1 << 16)):
                    return
                if _WHERE_IS_THE_CURSOR in piece:
                    self.type("\x1b[1;1R")
                if _WHAT_TERMINAL in piece:
                    self.type("\x1b[?62c")
                yield piece


@contextmanager
def open_chat(room: Room, command: Sequence[str] = (VEIL, "chat")) -> Iterator[Chat]:
    keyboard, screen = pty.openpty()
    termios.tcsetwinsize(screen, (40, 100))
    try:
        with room.start(command, stdin=screen, stdout=screen, stderr=screen) as process:
            os.close(screen)
            yield Chat(process.pid, keyboard)
    finally:
        os.close(keyboard)
