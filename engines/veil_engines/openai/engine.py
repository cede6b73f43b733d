"""Veil's own loop, for any OpenAI-compatible API."""

from collections.abc import Sequence
from typing import Self

import anyio

from veil.core.engine import Capabilities, Finding, Site, Stop, Turn
from veil.core.errors import ungrouped
from veil.core.messages import ToolCall
from veil.core.tools import ToolSpec
from veil.settings.providers import OpenAIProvider
from veil_engines import prices
from veil_engines.openai.client import ModelClient
from veil_engines.openai.connection import ApiConnection
from veil_engines.openai.discovery import examine, find_window


class OpenAIEngine:
    def __init__(self, provider: OpenAIProvider, site: Site) -> None:
        self._provider = provider
        self._connection = ApiConnection(provider)
        self._model = ModelClient(site.provider, provider, self._connection)
        self.capabilities = Capabilities(
            images=provider.images is not False, context_window=provider.context_window
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._connection.close()

    async def run(self, turn: Turn) -> Stop:
        await self._model.prepare(turn)
        while True:
            said, used, stop = await self._model.step(turn)
            await turn.emit(said, used)
            calls = [part for part in said.parts if isinstance(part, ToolCall)]
            if not calls:
                return stop
            await _call_tools(turn, calls)
            await turn.steering()

    async def context_window(self, model: str | None) -> int | None:
        return await self._model.context_window(model or self._provider.model)

    async def prewarm(self, model: str | None, tools: Sequence[ToolSpec]) -> None:
        """A local server is not made to load its model, which may never be needed."""
        await prices.load(self._provider)
        await self._connection.open()
        await find_window(self._connection, model or self._provider.model, load=False)

    async def check(self) -> Sequence[Finding]:
        return await examine(self._provider, self._connection)


async def _call_tools(turn: Turn, calls: Sequence[ToolCall]) -> None:
    """Hand the calls over together and in order. The runtime decides which may overlap."""
    if len(calls) == 1:
        await turn.call_tool(calls[0])
        return
    with ungrouped():
        async with anyio.create_task_group() as group:
            for call in calls:
                group.start_soon(turn.call_tool, call)
