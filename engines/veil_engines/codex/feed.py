"""The messages of one Codex turn, in the order in which things happened."""

import math
from typing import Any, NamedTuple

import anyio

from veil.core.messages import JsonObject
from veil_engines.codex.rpc import Connection

_CLOCK = "currentTime/read"
_USAGE, _LIMITS = "thread/tokenUsage/updated", "account/rateLimits/updated"
_LATE_SECONDS = 1.0
"""How long the clock is held for a tally that may never come."""


class Item(NamedTuple):
    method: str
    params: JsonObject
    request: Any
    """Its id, if it wants an answer."""


class Feed:
    """Codex 0.169 queues its notifications, so its request for the time can overtake those of the step
    before. That request is held until the step's tally, which is its last word: the usage, the rate limits,
    or both in that order.
    """

    def __init__(self, rpc: Connection, thread_id: str, turn_id: str | None) -> None:
        self._rpc, self._ours = rpc, (thread_id, turn_id)
        self._clock: Item | None = None
        self._tallied = True
        self._previous = ""
        """The method of the last item, apart from the clock."""

    async def next(self) -> Item:
        while not (self._clock and self._tallied):
            with anyio.move_on_after(_LATE_SECONDS if self._clock else math.inf) as wait:
                item = await self._receive()
            if wait.cancelled_caught:
                self._tallied = True
            elif item.method == _CLOCK:
                self._clock = item
            else:
                self._tallied |= item.method == _USAGE or (
                    item.method == _LIMITS and self._previous != _USAGE
                )
                self._previous = item.method
                return item
        clock, self._clock, self._tallied = self._clock, None, False
        return clock

    async def _receive(self) -> Item:
        """Passes over what is left from an earlier turn."""
        while True:
            message = await self._rpc.receive()
            params = message.get("params")
            params = params if isinstance(params, dict) else {}
            if (params.get("threadId", self._ours[0]), params.get("turnId", self._ours[1])) == self._ours:
                return Item(message["method"], params, message.get("id"))
