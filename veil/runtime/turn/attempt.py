"""One run of an engine: the `Turn` that it sees, and the recording of what it reports."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import assert_never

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
from veil.core.messages import JsonObject, Message, Notice, Text, ToolCall, ToolResult
from veil.core.tokens import tokens
from veil.core.tools import Verdict
from veil.runtime.conversation.compaction import Compactor, ModelContext, audience_of
from veil.runtime.conversation.window import ContextWindow
from veil.runtime.routing import Route
from veil.runtime.turn.harness import Harness
from veil.runtime.turn.limits import Meter, ReserveReached
from veil.runtime.turn.state import TurnState
from veil.runtime.turn.tool_calls import ToolCalls
from veil.store import bindings, tasks, usage
from veil.store.database import write

_Durable = Said | Used | Bound | Compacted | Notice


class BriefChanged(VeilError):
    """The run ends between two steps, so that another can start with a new brief or view."""


class EngineRun:
    """Implements `Turn`."""

    def __init__(
        self,
        state: TurnState,
        harness: Harness,
        meter: Meter,
        compactor: Compactor,
        route: Route,
        engine: Engine,
        binding: Binding | None,
        window: ContextWindow,
        plan_nearly_used: Callable[[], Awaitable[None]],
    ) -> None:
        self.binding = binding
        self.steps = 0
        self._state, self._log, self._harness, self._meter = state, state.log, harness, meter
        self._compactor, self._route, self._engine = compactor, route, engine
        self._capabilities, self._plan_nearly_used = engine.capabilities, plan_nearly_used
        self.audience = audience_of(route, self._capabilities)
        self._offer = harness.tools(), harness.system_prompt, harness.gate
        self.brief = Brief(
            system_prompt=harness.system_prompt,
            tools=harness.tools() if self._capabilities.tools else (),
            model=route.model,
            effort=route.effort,
            output_schema=harness.schema.strict if harness.schema else None,
            guarded=harness.gate.unguardable() is not None,
        )
        self.context = ModelContext(state.log, route, self.audience, window, self.brief)
        self._calls = ToolCalls(state, harness, meter.loops)
        self._unfinished: list[str] = []
        self._checkpoint_is_last = False
        self._has_answered = False
        self._metered = self._capabilities.metered

    async def prepare(self, overflow: EngineError | None = None) -> None:
        """Fit the history to the model. Raises `EngineError` if this engine may not have the turn.

        After an `overflow` the history must shrink, and if it cannot, that is raised again.
        """
        if not self._capabilities.gated and (reason := self._harness.gate.unguardable()):
            raise EngineError("unsupported", f"It has tools of its own that Veil cannot gate, and {reason}.")
        if not self._capabilities.gated and self._harness.gate.inherits_guards:
            self._harness.caution(
                f"{self._route.provider} has tools of its own that Veil cannot gate. The rules and hooks in "
                "your Claude Code and Codex files are not enforced on those."
            )
        await self._check_limits()
        if overflow is None:
            await self._drop_outdated_binding()
            keeps_itself = self._capabilities.compacts and self.binding is not None
            await self._compactor.fit(self.context, tokens(self.unseen()) if keeps_itself else None)
        elif not await self._compactor.shrink(self.context):
            raise overflow
        await self._drop_outdated_binding()

    @property
    def has_own_steps(self) -> bool:
        """Whether the engine's session holds its own work, and so may be larger than a new one would be."""
        return self.binding is not None and any(m.provider == self._route.provider for m in self.history())

    async def _drop_outdated_binding(self) -> None:
        """A session from before the view was trimmed holds another history."""
        if self.binding and self.binding.seen_seq < self.context.history.trimmed_at:
            await self._log.commit(also=[write(bindings.drop, self._log.session_id, self._route.provider)])
            self.binding = None

    async def perform(self) -> Stop:
        """However this ends, every stored call has a result, and a reply that broke off is kept."""
        key, can = (self._log.session_id, self._route.provider), self._capabilities
        if not can.gated or (can.unseen_tools and not self.brief.guarded):
            await self._state.recording.before_change()
        if self.binding is not None:
            await self._log.commit(also=[write(bindings.mark, *key, clean=False)])
        try:
            with ungrouped():
                return await self._engine.run(self)
        finally:
            self.binding = self.binding and replace(self.binding, clean=self._checkpoint_is_last)
            if self._checkpoint_is_last:
                await self._log.commit(also=[write(bindings.mark, *key, clean=True)])
            await self._calls.close()
            if text := "".join(self._unfinished).strip():
                await self._log.commit(replace(self._reply(Said((Text(text),))), partial=True))

    def history(self) -> Sequence[Message]:
        return self._log.view(self.audience)

    def unseen(self) -> Sequence[Message]:
        seen = self.binding.seen_seq if self.binding else -1
        return [message for message in self.history() if message.seq > seen]

    async def journal(self) -> Sequence[JsonObject]:
        database = self._log.host.database
        return await database.run(bindings.entries, self._log.session_id, self._route.provider)

    async def steering(self) -> Sequence[Message]:
        state, harness = self._state, self._harness
        if self._log.answer() is not None and not state.steered:
            return ()
        if harness.hooks.halted is not None:
            raise LimitReached(f"A hook ended the turn: {harness.hooks.halted}")
        await self._check_limits()
        if advice := self._meter.loops.advice():
            state.steer(advice, silent=True)
        if (harness.tools(), harness.system_prompt, harness.gate) != self._offer:
            raise BriefChanged
        if not self._capabilities.compacts and await self._compactor.fit(self.context) and self.binding:
            raise BriefChanged  # the engine's own session holds what has just been left out
        return await state.deliver()

    async def emit(self, *events: EngineEvent) -> None:
        durable: list[_Durable] = []
        for event in events:
            match event:
                case TextDelta():
                    self._unfinished.append(event.text)
                    self._log.publish(event)
                case ReasoningDelta():
                    self._log.publish(event)
                case Notice() if event.kind != "compaction":
                    self._log.publish(replace(event, text=self._state.redact(event.text)))
                case Used():
                    durable.append(replace(event, model=event.model or self._route.model))
                case Said() | Bound() | Compacted() | Notice():
                    durable.append(event)
                case QuotaReported():
                    self._log.publish(await self._log.host.note_quota(self._route, event))
                    if any(window.nearly_used for window in event.quota):
                        await self._plan_nearly_used()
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

    async def _check_limits(self) -> None:
        await self._meter.check(await self._log.host.on_extra_usage(self._route) or self._metered)
        if reserve := await self._meter.reserve(self._route):
            raise ReserveReached(reserve)

    def _reply(self, said: Said) -> Message:
        redact = self._state.redact
        parts = tuple(Text(redact(part.text)) if isinstance(part, Text) else part for part in said.parts)
        return Message("assistant", parts, self._route.provider, self._route.model, said.opaque)

    async def _record(self, events: Sequence[_Durable]) -> None:
        route, session_id = self._route, self._log.session_id
        replies = [self._reply(event) for event in events if isinstance(event, Said) and event.parts]
        notes = [Message("note", (event,), route.provider) for event in events if isinstance(event, Notice)]
        for compacted in (event for event in events if isinstance(event, Compacted)):
            notes += self.context.summarised(self._state.redact(compacted.summary))
        spent = [event for event in events if isinstance(event, Used)]
        checkpoints = [event for event in events if isinstance(event, Bound)]
        writes = [write(usage.add, self._meter.payer, route.provider, used) for used in spent]
        writes += [write(bindings.checkpoint, session_id, route.provider, bound) for bound in checkpoints]
        if replies and not self._has_answered:
            writes.append(write(tasks.note_answerer, session_id, route.provider, route.model))
        if replies:
            self._unfinished.clear()
            self._has_answered, self._checkpoint_is_last = True, False
        await self._log.commit(*notes, *replies, also=writes)
        self._calls.stored(call for reply in replies for call in reply.calls)
        if checkpoints:
            self.binding = Binding(
                checkpoints[-1].external_id, self._log.last_seq, checkpoints[-1].state, True
            )
            self._checkpoint_is_last = True
        for used in spent:
            await self._count(used)

    async def _count(self, used: Used) -> None:
        state, window = self._state, self.context.window
        self.steps += used.steps
        self._metered = used.metered
        if used.steps and used.usage.input_tokens and not self._capabilities.sums_usage:
            self.context.counted(used.usage.input_tokens + used.usage.output_tokens)
        state.change(
            usage=state.task.usage + used.usage, steps=state.task.steps + used.steps, model=used.model
        )
        self._meter.observe(self._route.provider, used)
        if await window.reported(used.context_window):
            await self._harness.fit_to(window.tokens)
        self._log.publish(replace(used, context_window=window.tokens))
