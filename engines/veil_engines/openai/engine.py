"""Veil's own loop, for any OpenAI-compatible Chat Completions API."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import anyio

from veil.core.engine import Capabilities, Finding, Site, Stop, Turn
from veil.core.errors import ungrouped
from veil.core.events import Used
from veil.core.messages import ToolCall
from veil.settings.providers import OpenAIProvider
from veil_engines import prices
from veil_engines.openai.checkup import examine
from veil_engines.openai.connection import Connection
from veil_engines.openai.failures import Refused
from veil_engines.openai.reply import Reply
from veil_engines.openai.request import Requests


class OpenAIEngine:
    def __init__(self, provider: OpenAIProvider, site: Site) -> None:
        self._provider = provider
        self._connection = Connection(provider)
        self._requests = Requests(provider)
        self.capabilities = Capabilities(
            images=provider.images is not False, context_window=provider.context_window
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._connection.close()

    async def run(self, turn: Turn) -> Stop:
        while True:
            reply = await self._ask(turn)
            said = reply.said()
            await turn.emit(said, self._used(reply, turn.brief.model or self._provider.model))
            calls = [part for part in said.parts if isinstance(part, ToolCall)]
            if not calls:
                return reply.stop
            await _call_tools(turn, calls)
            await turn.steering()

    async def check(self) -> Sequence[Finding]:
        return await examine(self._provider, self._connection)

    async def _ask(self, turn: Turn) -> Reply:
        """One step. A request that is refused for its form is sent again in a form that the server takes."""
        while True:
            try:
                return await self._connection.stream(
                    self._requests.body(turn.brief, turn.history()), turn.emit
                )
            except Refused as refusal:
                if not self._requests.adapt(refusal.complaint):
                    raise

    def _used(self, reply: Reply, asked: str | None) -> Used:
        # A router may answer with another model than was asked for, and bills that one.
        models = (reply.model or asked, asked)
        costs = (prices.cost(reply.usage, model, self._provider) for model in models)
        usage = replace(reply.usage, cost_usd=next((cost for cost in costs if cost is not None), None))
        return Used(
            usage, model=asked or reply.model, context_window=prices.context_window(asked, self._provider)
        )


async def _call_tools(turn: Turn, calls: Sequence[ToolCall]) -> None:
    """Hand the calls over together and in order. The runtime decides which may overlap."""
    if len(calls) == 1:
        await turn.call_tool(calls[0])
        return
    with ungrouped():
        async with anyio.create_task_group() as group:
            for call in calls:
                group.start_soon(turn.call_tool, call)
