"""Questions to a model outside any session, such as a summary or `/btw`. Only their cost is stored."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from veil.core.engine import Binding, Brief, Engine, Stop
from veil.core.errors import EngineError, ungrouped
from veil.core.events import Bound, EngineEvent, QuotaReported, Said, Used
from veil.core.history import Audience, History
from veil.core.messages import JsonObject, Message, ToolCall, ToolResult, user_message
from veil.core.tools import Verdict
from veil.core.transcript import quote
from veil.runtime.host import Host
from veil.runtime.routing import Route
from veil.store import usage
from veil.store.database import Database
from veil.store.usage import Payer

_MOST_STEPS = 3
"""Without tools. One more is allowed for each tool."""
_SIDE_QUESTION = (
    "The user asks a side question about the quoted conversation that they are having with an agent. "
    "Answer it briefly from that conversation. You have no tools, and the agent will not see your answer."
)


async def answer_side_question(
    host: Host, route: Route, cwd: Path, payer: Payer, conversation: Sequence[Message], question: str
) -> str:
    text = f"{quote(conversation)}\n\nThe side question: {question}"
    return await ask_aside(host, route, cwd, payer, _SIDE_QUESTION, text)


class CutOff(Exception):
    """The answer ended at the model's output limit."""


async def ask_aside(
    host: Host,
    route: Route,
    cwd: Path,
    payer: Payer,
    instructions: str,
    question: str,
    charge: Callable[[Used], None] | None = None,
    *,
    whole: bool = False,
) -> str:
    """With no tools, on an engine of its own, so a warm one's session is untouched.

    `charge` hears of what it cost, also if it fails. Raises `EngineError`, and with `whole` also `CutOff`.
    """
    brief = Brief(system_prompt=instructions, model=route.model, effort=route.effort, ephemeral=True)
    engine = await host.engine(route, cwd)
    if not engine.capabilities.toolless:
        raise EngineError("unsupported", f"{route.provider} cannot switch its own tools off.")
    await host.on_extra_usage(route)
    exchange = Exchange(brief, Audience(route.provider, route.model), _refuse)
    try:
        replies = await exchange.ask(engine, user_message(question), host.database, payer)
    finally:
        if charge:
            for used in exchange.used:
                charge(used)
        if exchange.quota:
            await host.note_quota(route, exchange.quota)
    if whole and exchange.stop == "length":
        raise CutOff
    if whole and exchange.stop == "refusal":
        raise EngineError("rejected", "The model refused.")
    if not replies or not replies[-1].text.strip():
        raise EngineError("rejected", "The model gave an empty answer.")
    return replies[-1].text


def _refuse(call: ToolCall) -> ToolResult:
    return ToolResult(call.id, "There are no tools here. Answer in words.", is_error=True)


class Exchange:
    """Implements `Turn`, in memory. `answer` gives the result of each call, and nothing else is ever run."""

    def __init__(self, brief: Brief, audience: Audience, answer: Callable[[ToolCall], ToolResult]) -> None:
        self.brief = brief
        self.binding: Binding | None = None
        self._audience, self._view, self._answer = audience, History(audience), answer
        self._messages: list[Message] = []
        self._journal: list[JsonObject] = []
        self.used: list[Used] = []
        self.quota: QuotaReported | None = None
        self.stop: Stop | None = None
        """Of the latest question, as is `used`."""

    async def ask(self, engine: Engine, question: Message, database: Database, payer: Payer) -> list[Message]:
        """Enters the engine for one run, and returns what followed the question. Raises `EngineError`."""
        self._add(question)
        self.used, start = [], len(self._messages)
        try:
            with ungrouped():
                async with engine:
                    self.stop = await engine.run(self)
        finally:
            for used in self.used:
                charge = replace(used, steps=0, model=used.model or self._audience.model)
                await database.run(usage.add, payer, self._audience.provider, charge)
        return self._messages[start:]

    def history(self) -> Sequence[Message]:
        return self._view.view(self._messages)

    def unseen(self) -> Sequence[Message]:
        return [m for m in self.history() if not self.binding or m.seq > self.binding.seen_seq]

    async def journal(self) -> Sequence[JsonObject]:
        return self._journal

    async def steering(self) -> Sequence[Message]:
        if sum(used.steps for used in self.used) >= _MOST_STEPS + len(self.brief.tools):
            without = "" if self.brief.tools else " where it has none"
            raise EngineError("rejected", f"The model kept calling tools{without}.")
        return ()

    async def emit(self, *events: EngineEvent) -> None:
        audience = self._audience
        for event in events:
            match event:
                case Said() if event.parts:
                    self._add(
                        Message("assistant", event.parts, audience.provider, audience.model, event.opaque)
                    )
                case Bound():
                    same = self.binding and self.binding.external_id == event.external_id
                    self._journal = [*(self._journal if same else ()), *event.entries]
                    self.binding = Binding(event.external_id, len(self._messages), event.state, True)
                case Used():
                    self.used.append(event)
                case QuotaReported():
                    self.quota = event

    async def call_tool(self, call: ToolCall) -> ToolResult:
        return await self.observe(call, self._answer(call))

    async def authorize(self, call: ToolCall) -> Verdict:
        return Verdict(False, call.arguments, (await self.call_tool(call)).text)

    async def observe(self, call: ToolCall, result: ToolResult) -> ToolResult:
        self._add(Message("tool", (result,)))
        return result

    def _add(self, message: Message) -> None:
        self._messages.append(replace(message, seq=len(self._messages) + 1))
