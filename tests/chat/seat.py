"""A user's seat at a chat that runs in this process: a keyboard, and an emulated terminal."""

import io
from contextlib import asynccontextmanager

import anyio
import pyte
from prompt_toolkit.input import create_pipe_input

from veil.cli.chat.terminal import Terminal
from veil.cli.flags import SessionFlags
from veil.cli.options import Common
from veil.core.errors import sole
from veil.core.tasks import TurnOptions

CTRL_C, CTRL_D, CTRL_G, CTRL_O = "\x03", "\x04", "\x07", "\x0f"
UP, DOWN, SHIFT_TAB = "\x1b[A", "\x1b[B", "\x1b[Z"


class Seat(io.StringIO):
    """The chat takes it for 80 by 24. It is taller, so that nothing scrolls away."""

    def __init__(self, keyboard):
        super().__init__()
        self.type, self.type_bytes = keyboard.send_text, keyboard.send_bytes
        self.status = None
        self._screen = pyte.Screen(80, 400)
        self._emulator = pyte.Stream(self._screen)
        self._text = ""

    def write(self, text):
        self._emulator.feed(text)
        self._text = None
        return super().write(text)

    @property
    def text(self):
        if self._text is None:
            rows = [row for _, row in sorted(self._screen.buffer.items())]
            lines = ("".join(row[x].data for x in range(max(row, default=-1) + 1)).rstrip() for row in rows)
            self._text = "\n".join(lines).rstrip()
        return self._text

    @property
    def status_line(self):
        return self.text.rpartition("\n")[2]

    def colour_of(self, text):
        for row in self._screen.buffer.values():
            if (x := "".join(row[x].data for x in range(80)).find(text)) >= 0:
                return row[x].fg
        return None

    async def until(self, condition):
        with anyio.move_on_after(60):
            while not condition():
                await anyio.sleep(0.02)
        assert condition(), self.text

    async def see(self, text, times=1):
        """Wherever its lines break."""
        await self.until(lambda: " ".join(self.text.split()).count(text) >= times)

    async def idle(self):
        await self.until(lambda: "context" in self.status_line and "Ctrl-C stops" not in self.text)

    async def send(self, line, expecting):
        """Enter a line, and wait for one more `expecting`."""
        before = " ".join(self.text.split()).count(expecting)
        self.type(line + "\r")
        await self.see(expecting, before + 1)

    async def do(self, line, expecting):
        await self.send(line, expecting)
        await self.idle()


@asynccontextmanager
async def chat(prompt=None, *, latest=False, **options):
    """On the way out, the line is cleared and Ctrl-D is pressed."""
    with create_pipe_input() as keyboard:
        seat = Seat(keyboard)

        async def run():
            terminal = Terminal(keyboard, seat)
            seat.status = await terminal.run(
                Common(), SessionFlags(latest=latest), TurnOptions(**options), prompt
            )

        try:
            async with anyio.create_task_group() as group:
                group.start_soon(run)
                yield seat
                seat.type("\x05\x15" + CTRL_D)
                await seat.until(lambda: seat.status is not None)
        except BaseExceptionGroup as errors:
            raise sole(errors) from None
