"""A running turn, told in lines, on stderr unless another stream is given."""

import sys
import time
from typing import TextIO

import anyio

from veil.cli import describe
from veil.cli.live import LiveLine
from veil.cli.output import Style, is_terminal, paint, write
from veil.core.events import (
    AttemptStarted,
    Event,
    Recorded,
    Sleeping,
    SubagentCall,
    ToolFinished,
    ToolStarted,
)
from veil.core.messages import Message, Notice, ToolCall, ToolResult
from veil.core.wording import call_line, one_line, result_line


class Progress:
    """A listener. In a terminal, `tick` keeps a last line that says what the turn is waiting for."""

    def __init__(self, cwd: str = "", stream: TextIO | None = None) -> None:
        self.cwd = cwd
        self._stream = stream or sys.stderr
        self._live = is_terminal(self._stream)
        self._running: dict[str, ToolCall] = {}
        self.provider = ""
        self._switched = False
        self._since = time.monotonic()
        self._until = 0.0
        self._last = LiveLine(self._stream)

    def __call__(self, event: Event) -> None:
        match event:
            case AttemptStarted():
                if not self._switched:
                    self.line(describe.route(event.provider, event.model), "dim")
                self.provider, self._switched, self._until = event.provider, False, 0
            case Recorded():
                self._message(event.message)
            case ToolStarted():
                self._running[event.call.id], self._since = event.call, time.monotonic()
            case ToolFinished():
                self._running.pop(event.call.id, None)
                self._tool(event.call, event.result)
            case SubagentCall() if event.result is not None:
                self._tool(event.call, event.result, event.agent)
            case Notice():
                self.line(event.text, "dim" if event.kind in ("status", "compaction") else "yellow")
            case Sleeping():
                self._until = event.until
                left = describe.duration(event.until - time.time())
                self.line(f"{event.reason} Waiting {left}, until {describe.moment(event.until)}.", "yellow")

    def line(self, text: str, style: Style | None = None) -> None:
        self.clear()
        write(self._stream, paint(text, style, self._stream) + "\n")
        self._since = time.monotonic()

    def clear(self) -> None:
        self._last.clear()

    async def tick(self) -> None:
        """Run until cancelled."""
        while self._live:
            await anyio.sleep(0.25)
            self._last.show(self._status(), "dim")

    def _status(self) -> str:
        if (left := self._until - time.time()) > 0:
            return f"Going on in {describe.duration(left)}. Ctrl-C stops."
        call = next(iter(self._running.values()), None)
        what = call_line(call, self.cwd, 50) if call else f"{self.provider or 'veil'} is working"
        return f"{what} ({describe.duration(time.monotonic() - self._since)})"

    def _message(self, message: Message) -> None:
        for part in message.parts:
            if isinstance(part, Notice):
                self._switched |= part.kind == "switch"
                self(part)
        if message.calls and message.text.strip():
            self.line(f"  {one_line(message.text, 200)}")

    def _tool(self, call: ToolCall, result: ToolResult, agent: str = "") -> None:
        mark = paint("✗", "red", self._stream) if result.is_error else paint("✓", "green", self._stream)
        outcome = paint(result_line(call, result), "dim", self._stream)
        self.clear()
        lead = f"    {mark} {one_line(agent)}:" if agent else f"  {mark}"
        write(self._stream, f"{lead} {call_line(call, self.cwd)}  {outcome}\n")
        self._since = time.monotonic()
