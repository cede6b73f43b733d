"""One question to a model with no tools, outside any session: for summaries and side questions."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from veil.core.engine import Binding, Brief
from veil.core.errors import EngineError, ungrouped
from veil.core.events import EngineEvent, Said, Used
from veil.core.messages import JsonObject, Message, Text, ToolCall, ToolResult, user_message
from veil.core.tools import Verdict
from veil.runtime.host import Host
from veil.runtime.router import Route
from veil.store import usage
from veil.store.usage import Payer

_NO_TOOLS = "There are no tools here. Answer in words."
_MOST_STEPS = 3


class _Exchange:
    """A `Turn` that stores nothing."""

    binding: Binding | None = None

    def __init__(self, brief: Brief, question: str) -> None:
        self.brief = brief
        self.answer = ""
        self.used: list[Used] = []
        self._messages = [user_message(question)]

    def history(self) -> Sequence[Message]:
        return self._messages

    unseen = history

    async def journal(self) -> Sequence[JsonObject]:
        return ()

    async def steering(self) -> Sequence[Message]:
        if sum(used.steps for used in self.used) >= _MOST_STEPS:
            raise EngineError("rejected", "The model kept calling tools where it has none.")
        return ()

    async def emit(self, *events: EngineEvent) -> None:
        for event in events:
            if isinstance(event, Used):
                self.used.append(event)
            elif isinstance(event, Said):
                self._messages.append(Message("assistant", event.parts, opaque=event.opaque))
                self.answer = "\n\n".join(part.text for part in event.parts if isinstance(part, Text))

    async def call_tool(self, call: ToolCall) -> ToolResult:
        return await self.observe(call, ToolResult(call.id, _NO_TOOLS, is_error=True))

    async def authorize(self, call: ToolCall) -> Verdict:
        return Verdict(False, call.arguments, _NO_TOOLS)

    async def observe(self, call: ToolCall, result: ToolResult) -> ToolResult:
        self._messages.append(Message("tool", (result,)))
        return result


async def ask_aside(
    host: Host, route: Route, cwd: Path, payer: Payer, instructions: str, question: str
) -> str:
    """It runs on an engine of its own, so a warm one's session is untouched. Raises `EngineError`."""
    brief = Brief(system_prompt=instructions, model=route.model, effort=route.effort, ephemeral=True)
    exchange = _Exchange(brief, question)
    engine = host.engine(route, cwd)
    if not engine.capabilities.toolless:
        raise EngineError("unsupported", f"{route.provider} cannot switch its own tools off.")
    try:
        with ungrouped():
            async with engine:
                await engine.run(exchange)
    finally:
        for used in exchange.used:
            charge = replace(used, steps=0, model=used.model or route.model)
            await host.database.run(usage.add, payer, route.provider, charge)
    if not exchange.answer.strip():
        raise EngineError("rejected", "The model gave an empty answer.")
    return exchange.answer
