"""One run of an engine: the `Turn` that it sees, and the recording of what it reports."""

from collections.abc import Sequence
from dataclasses import replace
from typing import assert_never

from sqlalchemy import Connection

from veil.core.engine import Binding, Brief, Engine, Stop
from veil.core.errors import EngineError, LimitReached, VeilError, ungrouped
from veil.core.events import (
    Bound,
    Compacted,
    EngineEvent,
    QuotaReported,
    ReasoningDelta,
    Said,
    TextDelta,
    Used,
)
from veil.core.fitting import CHARACTERS_PER_TOKEN, tokens
from veil.core.messages import JsonObject, Message, Notice, Text, ToolCall, ToolResult
from veil.core.tools import Verdict
from veil.runtime.conversation.compaction import reader_for
from veil.runtime.router import Route
from veil.runtime.turns.calls import Calls
from veil.runtime.turns.turn import TurnState
from veil.store import bindings, tasks, usage


class ToolsChanged(VeilError):
    """The run ends between two steps, so that another can start with a new brief."""


class Run:
    """Implements `Turn`."""

    def __init__(self, turn: TurnState, route: Route, engine: Engine, binding: Binding | None) -> None:
        self.binding = binding
        self.steps = 0
        self._turn, self._route, self._engine = turn, route, engine
        self._ledger = turn.ledger
        self._capabilities = engine.capabilities
        self._tools = turn.tools()
        self.reader = reader_for(route, self._capabilities)
        self.window = route.settings.context_window or self._capabilities.context_window
        self.brief = Brief(
            system_prompt=turn.system_prompt,
            tools=self._tools if self._capabilities.tools else (),
            model=route.model,
            effort=route.effort,
            output_schema=turn.answer.strict if turn.answer else None,
            guarded=turn.gate.unguardable() is not None,
        )
        self._calls = Calls(turn)
        self._unfinished: list[str] = []
        self._checkpoint_is_last = False
        self._has_answered = False
        self._metered = self._capabilities.metered
        self._counted = 0
        """The size of the context at the last step, as the provider counted it."""
        self._measured = 0, 0
        """How many messages of the view have been estimated, and their tokens."""

    async def prepare(self) -> None:
        """Raises `EngineError` if this engine may not have the turn."""
        if not self._capabilities.gated and (reason := self._turn.gate.unguardable()):
            raise EngineError("unsupported", f"It has tools of its own that Veil cannot gate, and {reason}.")
        await self._turn.meter.check(self._metered)
        await self._fit(self.unseen() if self._capabilities.compacts else self.history())

    async def perform(self) -> Stop:
        """However this ends, every stored call has a result, and a reply that broke off is kept."""
        session_id, provider = self._ledger.session_id, self._route.provider
        if self.binding is not None:
            await self._ledger.commit(also=lambda db: bindings.mark(db, session_id, provider, clean=False))
        try:
            with ungrouped():
                return await self._engine.run(self)
        finally:
            clean = self._checkpoint_is_last
            self._turn.engines.left(provider, self.binding and replace(self.binding, clean=clean))
            if clean:
                await self._ledger.commit(also=lambda db: bindings.mark(db, session_id, provider, clean=True))
            await self._calls.close()
            if text := "".join(self._unfinished).strip():
                await self._ledger.commit(replace(self._reply(Said((Text(text),))), partial=True))

    def history(self) -> Sequence[Message]:
        return self._ledger.view(self.reader)

    def unseen(self) -> Sequence[Message]:
        seen = self.binding.seen_seq if self.binding else -1
        return [message for message in self.history() if message.seq > seen]

    async def journal(self) -> Sequence[JsonObject]:
        database = self._turn.host.database
        return await database.run(bindings.entries, self._ledger.session_id, self._route.provider)

    async def steering(self) -> Sequence[Message]:
        turn = self._turn
        if self._ledger.answer() is not None and not turn.steering.wants_answer:
            return ()
        if turn.hooks.halted is not None:
            raise LimitReached(f"A hook ended the turn: {turn.hooks.halted}")
        await turn.meter.check(self._metered)
        if advice := turn.progress.advice():
            turn.steering.add(advice, silent=True)
        if turn.tools() != self._tools:
            raise ToolsChanged
        if self.window and not self._capabilities.compacts:
            await self._fit(self.history())
        return await turn.steering.deliver()

    async def emit(self, *events: EngineEvent) -> None:
        durable: list[Said | Used | Bound | Notice] = []
        for event in events:
            match event:
                case TextDelta():
                    self._unfinished.append(event.text)
                    self._ledger.publish(event)
                case ReasoningDelta():
                    self._ledger.publish(event)
                case Notice() if event.kind != "compaction":
                    self._ledger.publish(replace(event, text=self._turn.redact(event.text)))
                case Used():
                    durable.append(replace(event, model=event.model or self._route.model))
                case Said() | Bound() | Notice():
                    durable.append(event)
                case QuotaReported() | Compacted():
                    pass
                case _:
                    assert_never(event)
        if durable:
            await self._record(durable)

    async def call_tool(self, call: ToolCall) -> ToolResult:
        self._checkpoint_is_last = False
        return await self._calls.run(call)

    async def authorize(self, call: ToolCall) -> Verdict:
        self._checkpoint_is_last = False
        return await self._calls.authorize(call)

    async def observe(self, call: ToolCall, result: ToolResult) -> ToolResult:
        self._checkpoint_is_last = False
        return await self._calls.observe(call, result)

    def _reply(self, said: Said) -> Message:
        redact = self._turn.redact
        parts = tuple(Text(redact(part.text)) if isinstance(part, Text) else part for part in said.parts)
        return Message("assistant", parts, self._route.provider, self._route.model, said.opaque)

    async def _record(self, events: Sequence[Said | Used | Bound | Notice]) -> None:
        turn, route, session_id = self._turn, self._route, self._ledger.session_id
        replies = [self._reply(event) for event in events if isinstance(event, Said) and event.parts]
        notes = [Message("note", (event,), route.provider) for event in events if isinstance(event, Notice)]
        spent = [event for event in events if isinstance(event, Used)]
        checkpoints = [event for event in events if isinstance(event, Bound)]
        first = bool(replies) and not self._has_answered
        positions: list[int] = []

        def write(connection: Connection) -> None:
            for used in spent:
                usage.add(connection, turn.payer, route.provider, used)
            for bound in checkpoints:
                positions.append(bindings.checkpoint(connection, session_id, route.provider, bound))
            if first:
                tasks.note_answerer(connection, session_id, route.provider, route.model)

        if replies:
            self._unfinished.clear()
            self._has_answered, self._checkpoint_is_last = True, False
        await self._ledger.commit(*notes, *replies, also=write)
        self._calls.stored(call for reply in replies for call in reply.calls)
        if checkpoints:
            self.binding = Binding(checkpoints[-1].external_id, positions[-1], checkpoints[-1].state, True)
            self._checkpoint_is_last = True
        for used in spent:
            self._count(used)

    def _count(self, used: Used) -> None:
        turn = self._turn
        self.steps += used.steps
        self._metered = used.metered
        self.window = self._route.settings.context_window or used.context_window or self.window
        if used.steps:
            self._counted = used.usage.input_tokens + used.usage.output_tokens
        turn.change(usage=turn.task.usage + used.usage, steps=turn.task.steps + used.steps, model=used.model)
        turn.meter.observe(self._route.provider, used)
        self._ledger.publish(replace(used, context_window=self.window))

    async def _fit(self, view: Sequence[Message]) -> None:
        """Compact if the engine is about to get more than its window should hold."""
        if not self.window:
            return
        count, size = self._measured
        size += tokens(view[count:])
        self._measured = len(view), size
        context = max(self._counted, size + len(self.brief.system_prompt) // CHARACTERS_PER_TOKEN)
        compactor = self._turn.compactor
        if compactor.is_full(size, context, self.window):
            self._measured, self._counted = (0, 0), 0
            await compactor.compact(self._route, self.reader, self.window, "full")
