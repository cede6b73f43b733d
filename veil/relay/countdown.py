"""The moment between two UIs, in which the user can decline the switch."""

import math
import os
import termios
import tty
from contextlib import suppress
from typing import Literal

import anyio

_YES, _NO = (b"\r", b"\n", b"y", b"Y"), (b"n", b"N", b"\x1b")
_LEAVE = (b"\x03", b"\x04", b"")


async def agreed(next_up: str, seconds: float | Literal["ask"]) -> bool | None:
    """None if the user wants neither. What was typed for the UI before this began counts for nothing."""
    if seconds == 0:
        return True
    modes, deadline = termios.tcgetattr(0), anyio.current_time() + (math.inf if seconds == "ask" else seconds)
    tty.setraw(0, termios.TCSAFLUSH)
    try:
        while (left := deadline - anyio.current_time()) > 0:
            question = (
                f"Switch to {next_up}?"
                if seconds == "ask"
                else f"Switching to {next_up} in {math.ceil(left)} s."
            )
            os.write(1, f"\r\x1b[K{question} Enter: switch, n: stay ".encode())
            with anyio.move_on_after(left % 1 or 1 if seconds != "ask" else None):
                await anyio.wait_readable(0)
                if (key := os.read(0, 1024)) in (*_YES, *_NO, *_LEAVE):
                    return None if key in _LEAVE else key in _YES
        return True
    finally:
        with suppress(OSError, termios.error):
            os.write(1, b"\r\x1b[K")
            termios.tcsetattr(0, termios.TCSADRAIN, modes)
