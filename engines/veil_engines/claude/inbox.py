"""The queue between the SDK's tasks, which outlive a run, and the run, which alone may call the turn."""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal

import anyio

from veil.core.errors import EngineError
from veil.core.messages import JsonObject, ToolResult

Topic = Literal["before_tool", "confirm", "call", "after_tools"]


@dataclass(slots=True)
class CliRequest:
    """Something that the CLI waits for. Left unanswered, it holds the CLI until that is stopped."""

    topic: Topic
    given: JsonObject
    answer: JsonObject = field(default_factory=dict)
    result: ToolResult | None = None
    """The answer to a `call`."""
    answered: anyio.Event = field(default_factory=anyio.Event)


class Inbox:
    def __init__(self) -> None:
        self.ended = False
        self._items: deque[JsonObject | CliRequest | EngineError] = deque()
        self._arrived = anyio.Event()

    def put(self, item: JsonObject | CliRequest | EngineError) -> None:
        self._items.append(item)
        self._arrived.set()

    def end(self) -> None:
        self.ended = True
        self._arrived.set()

    async def ask(self, topic: Topic, given: JsonObject) -> CliRequest:
        self.put(request := CliRequest(topic, given))
        await request.answered.wait()
        return request

    async def take(self) -> JsonObject | CliRequest | None:
        """The next item, or None once the CLI's output has ended. An error that was put is raised."""
        while not self._items:
            if self.ended:
                return None
            self._arrived = anyio.Event()
            await self._arrived.wait()
        if isinstance(item := self._items.popleft(), EngineError):
            raise item
        return item
