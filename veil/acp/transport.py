"""The SDK's messages on Veil's wire. Its own stdio takes only pipes, and lines of any length."""

import json
from collections.abc import Callable

import anyio

from veil.core.messages import JsonObject
from veil.process.wire import Wire

_LAST_ANSWERS = 1.5
"""Seconds that open requests get after the end of stdin."""


class Transport:
    """`ended` is called at the end of stdin, and `answered` with each result that has been sent."""

    def __init__(self, wire: Wire, ended: Callable[[], None], answered: Callable[[object], None]) -> None:
        self._wire, self._ended, self._answered = wire, ended, answered
        self._unanswered = 0

    async def receive(self) -> JsonObject | None:
        while (line := await self._wire.read()) is not None:
            try:
                message = json.loads(line)
            except (ValueError, RecursionError):
                await self._wire.refuse(-32700, "The line is not JSON, or is nested too deeply.")
                continue
            match message:
                case {"method": str()}:
                    self._unanswered += "id" in message
                    return dict(message)
                case {"id": _, "error": dict()} | {"id": _, "result": _} if "method" not in message:
                    return dict(message)
            await self._wire.refuse(-32600, "The line is no JSON-RPC request, notification or response.")
        self._ended()
        with anyio.move_on_after(_LAST_ANSWERS):
            while self._unanswered:
                await anyio.sleep(0.01)
        return None

    async def send(self, message: JsonObject) -> None:
        # The SDK puts pydantic's faults into an error as they are, with any exception in them.
        await self._wire.write(json.dumps(message, ensure_ascii=False, default=str) + "\n")
        self._unanswered -= "method" not in message
        if "result" in message:
            self._answered(message["result"])

    async def close(self) -> None:
        """The wire lasts as long as the process."""
