"""A running turn, told in lines on stderr."""

import os
import sys
import time
from contextlib import suppress

import anyio

from veil.cli import describe
from veil.cli.output import Style, err, is_terminal, one_line, paint, write
from veil.core.events import AttemptStarted, Event, Recorded, Sleeping, ToolFinished, ToolStarted
from veil.core.messages import Message, Notice, ToolCall, ToolResult

_CLEAR = "\r\x1b[K"


class Progress:
    """A listener. In a terminal, `tick` keeps a last line that says what the turn is waiting for."""

    def __init__(self, cwd: str = "") -> None:
        self.cwd = cwd
        self._live = is_terminal(sys.stderr)
        self._running: dict[str, ToolCall] = {}
        self._provider = ""
        self._switched = False
        self._since = time.monotonic()
        self._until = 0.0
        self._shown = False

    def __call__(self, event: Event) -> None:
        match event:
            case AttemptStarted():
                if not self._switched:
                    self.line(describe.route(event.provider, event.model), "dim")
                self._provider, self._switched, self._until = event.provider, False, 0
            case Recorded():
                self._message(event.message)
            case ToolStarted():
                self._running[event.call.id], self._since = event.call, time.monotonic()
            case ToolFinished():
                self._running.pop(event.call.id, None)
                self._tool(event.call, event.result)
            case Notice():
                self.line(event.text, "dim" if event.kind in ("status", "compaction") else "yellow")
            case Sleeping():
                self._until = event.until
                left = describe.duration(event.until - time.time())
                self.line(f"{event.reason} Waiting {left}, until {describe.moment(event.until)}.", "yellow")

    def line(self, text: str, style: Style | None = None) -> None:
        self.clear()
        err(text, style)
        self._since = time.monotonic()

    def clear(self) -> None:
        if self._shown:
            self._shown = False
            write(sys.stderr, _CLEAR)

    async def tick(self) -> None:
        """Run until cancelled."""
        while self._live:
            await anyio.sleep(0.25)
            with suppress(OSError):  # the terminal has closed
                status = one_line(self._status(), _columns() - 1)
                self._shown = True
                write(sys.stderr, _CLEAR + paint(status, "dim", sys.stderr))

    def _status(self) -> str:
        if (left := self._until - time.time()) > 0:
            return f"Going on in {describe.duration(left)}. Ctrl-C stops."
        call = next(iter(self._running.values()), None)
        what = describe.call_line(call, self.cwd, 50) if call else f"{self._provider or 'veil'} is working"
        return f"{what} ({describe.duration(time.monotonic() - self._since)})"

    def _message(self, message: Message) -> None:
        for part in message.parts:
            if isinstance(part, Notice):
                self._switched |= part.kind == "switch"
                self(part)
        if message.calls and message.text.strip():
            self.line(f"  {one_line(message.text, 200)}")

    def _tool(self, call: ToolCall, result: ToolResult) -> None:
        mark = paint("✗", "red", sys.stderr) if result.is_error else paint("✓", "green", sys.stderr)
        outcome = paint(describe.result_line(call, result), "dim", sys.stderr)
        self.clear()
        write(sys.stderr, f"  {mark} {describe.call_line(call, self.cwd)}  {outcome}\n")
        self._since = time.monotonic()


def _columns() -> int:
    return os.get_terminal_size(sys.stderr.fileno()).columns or 80
