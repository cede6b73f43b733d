"""A turn from its prompt to its ending. The supervisor calls `begin`, `run` and `end`, under the lease."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import anyio

from veil.core.asking import Approval, Postponed, Question, asked_about
from veil.core.errors import BudgetSpent, ChainExhausted, LimitReached, StoreError, VeilError, describe_bug
from veil.core.events import ToolFinished
from veil.core.history import UNKNOWN_OUTCOME, unanswered
from veil.core.messages import Message, ToolCall, ToolResult, user_message
from veil.core.tasks import Failure, Status, Task
from veil.core.wording import count
from veil.runtime.conversation.compaction import Compactor
from veil.runtime.host import WarmEngines
from veil.runtime.turn.check import BrokenCheck, Check
from veil.runtime.turn.commands import Expansion
from veil.runtime.turn.failover import Failover
from veil.runtime.turn.harness import Harness
from veil.runtime.turn.limits import Meter
from veil.runtime.turn.state import TurnState
from veil.runtime.turn.tool_calls import NOT_RUN, ToolCalls
from veil.store import tasks, usage
from veil.store.database import write

SCHEMA_RETRIES = 2
STOP_HOOK_RETRIES = 8
_UNFINISHED = "length", "refusal"


@dataclass(frozen=True, slots=True, kw_only=True)
class Opening:
    """The state in which a turn finds its task and its session."""

    stored: bool
    """The task is in the store already."""
    started: bool
    """So is its prompt."""
    first: bool
    """It is the first turn since this process opened the session."""
    last: bool
    """The session closes after it."""
    in_batch: bool = False
    """Its batch runs it, so spent providers leave it unfinished, not failed."""


@dataclass(frozen=True, slots=True)
class Ending:
    status: Status
    output: Any = None
    error: Failure | None = None
    pending: Approval | Question | None = None


class RunningTurn:
    def __init__(
        self,
        state: TurnState,
        harness: Harness,
        engines: WarmEngines,
        compactor: Compactor,
        meter: Meter,
        opening: Opening,
    ) -> None:
        self.state, self.harness, self.meter = state, harness, meter
        self.failover = Failover(state, harness, meter, engines, compactor)
        self.check = Check(state, harness, self.failover)
        self._log, self._engines, self._opening = state.log, engines, opening
        self._before = state.task
        self._expansion = Expansion(state, harness, meter.loops)

    async def begin(self) -> None:
        """Store the task as the session's running turn."""
        state, before = self.state, self._before
        state.change(
            status="running", output=None, error=None, pending=None, resets_at=None, sleeping_until=None
        )
        state.change(verified=False if self.check.command() else None)
        writes = [] if self._opening.stored else [write(tasks.create, before, state.request)]
        if before.error is not None and before.error.kind == "limit":
            writes.append(write(usage.renew, before.task_id))
        await self._log.commit(also=[*writes, write(tasks.claim, state.task, before.status, state.request)])
        self._log.task_id = before.task_id

    async def run(self, race: "RaceRunner") -> Ending:
        """Every expected failure becomes an ending. A cancellation passes through, and so does a bug."""
        timeout, redact = self.harness.options.timeout, self.state.redact
        timeout = (self.harness.agent.limits.timeout or math.inf) if timeout is None else timeout
        try:
            with anyio.move_on_after(timeout):
                return await self._open() or await (
                    race(self) if self.harness.options.race else self._converse()
                )
            raise LimitReached(f"The task reached its time limit of {timeout:g} s.")
        except Postponed as postponed:
            return Ending("waiting", pending=postponed.request)
        except LimitReached as error:
            kind = "budget" if isinstance(error, BudgetSpent) else "limit"
            return Ending("limit", error=Failure(kind, redact(str(error))))
        except ChainExhausted as error:
            self.state.change(resets_at=error.resets_at)
            pauses = self._opening.in_batch and error.resets_at is not None
            return Ending("interrupted" if pauses else "failed", error=Failure(error.kind, str(error)))
        except BrokenCheck as error:
            return Ending("failed", error=Failure("verify", str(error)))
        except VeilError as error:
            kind = "store" if isinstance(error, StoreError) else "error"
            return Ending("failed", error=Failure(kind, redact(str(error))))

    def broken_by(self, bug: Exception, output: Any = None) -> Ending:
        return Ending("failed", output, Failure("error", self.state.redact(describe_bug(bug))))

    async def end(self, ending: Ending) -> None:
        """Store how it ended. This raises nothing, and a cancellation does not cut it short."""
        state = self.state
        state.ending = True
        if self._opening.last or (ending.error and ending.error.kind in ("store", "error")):
            ending = await self._stop_engines(ending)  # after a fault, they may hold what the store does not
        await state.recording.finish()
        pending = ending.pending or (state.task.pending if state.suspended else None)
        state.change(status=ending.status, output=ending.output, error=ending.error, pending=pending)
        try:
            await state.deliver()  # what the user typed is kept, though no model got to see it
            await state.save()
        except StoreError as error:
            state.change(status="failed", error=Failure("store", str(error)))
            await self._stop_engines(ending)

    async def _stop_engines(self, ending: Ending) -> Ending:
        try:
            await self._engines.stop_all()
        except Exception as bug:  # noqa: BLE001 - it fails this turn and nothing else
            return ending if ending.error else self.broken_by(bug, ending.output)
        return ending

    async def _open(self) -> Ending | None:
        """Bring the conversation to where a model can go on, or say why it must not."""
        state, hooks = self.state, self.harness.hooks
        for warning in self.harness.warnings:
            self.harness.caution(warning)
        await self._settle_open_calls()
        await state.deliver()
        greeting = await self._fire_start_hook() if self._opening.first else ""
        if self._opening.started:
            await self._expansion.store(resumed=True)
            if self._before.error and self._before.error.kind in _UNFINISHED:
                await state.tell_model("Your last answer broke off. Go on.")
            elif self._before.error and self._before.error.kind == "denied":
                await state.tell_model("The rules may have changed. Try what was denied once more.")
            return None
        said = await hooks.fire("UserPromptSubmit", prompt=state.request.prompt)
        if said.blocked or said.halt:
            reason = state.redact(f"A hook blocked the prompt: {said.reason if said.blocked else said.halt}")
            return Ending("failed", error=Failure("blocked", reason))
        added = [
            user_message(state.redact(text), automatic=True) for text in (greeting, said.context) if text
        ]
        prompt = user_message(state.request.prompt, *state.request.images)
        await self._log.commit(*added, prompt, also=[write(tasks.mark_started, state.task)])
        await self._expansion.store(resumed=False)
        return None

    async def _fire_start_hook(self) -> str:
        agent, hooks = self.harness.agent, self.harness.hooks
        if agent.mode == "subagent":
            return (await hooks.fire("SubagentStart", agent.name, agent_type=agent.name)).context
        source = "resume" if self._log.messages else "startup"
        return (await hooks.fire("SessionStart", source, source=source)).context

    async def _settle_open_calls(self) -> None:
        """A call that waited for an answer runs now, and a resumable one goes on. None is ever replayed."""
        if not (open_calls := unanswered(self._log.messages)):
            return
        resumed, going_on = self._opening.started, list[ToolCall]()
        pending = (self._before if resumed else await self._previous_task()).pending
        for call in open_calls:
            tool = self.harness.toolbox.get(call.name)
            # Any other tool may have done half of its work before it asked.
            harmless = isinstance(pending, Approval) or (tool is not None and tool.spec.effect == "internal")
            asked = pending is not None and call.id == asked_about(pending) and harmless
            resumable = tool is not None and tool.spec.resumable
            if resumed and asked:
                going_on.insert(0, call)  # before another can stop the turn, and the answer be lost
            elif resumed and resumable:
                going_on.append(call)
            else:
                result = ToolResult(call.id, NOT_RUN if asked and not resumable else UNKNOWN_OUTCOME, True)
                await self._log.commit(Message("tool", (result,)))
                self._log.publish(ToolFinished(call, result))
        calls = ToolCalls(self.state, self.harness, self.meter.loops)
        calls.carried_over(going_on)
        try:
            for call in going_on:
                await calls.run(call)
        finally:
            await calls.close()

    async def _previous_task(self) -> Task:
        host, previous = self._log.host, self._log.info.task_id
        return await host.database.quick(tasks.get, previous, host.holder) if previous else self._before

    async def _converse(self) -> Ending:
        """Let the model work until it has given an answer that nobody sends back."""
        state, schema = self.state, self.harness.schema
        silences = misfits = objections = 0
        while True:
            stop = await self.failover.carry() if self._log.answer() is None else "done"
            text = self._log.answer()
            await state.poll_inbox()
            if state.steered and await state.deliver():
                continue
            if stop == "length":
                cut_off = "The answer was cut off at the model's output limit."
                return Ending("limit", text, Failure(stop, cut_off))
            if stop == "refusal":
                return Ending(
                    "failed", text, Failure(stop, "The model refused. Put the request another way.")
                )
            if text is None:
                if (silences := silences + 1) > 1:
                    raise LimitReached("The model stopped twice without an answer.")
                await state.tell_model(
                    "You stopped without an answer. Finish the work, or say where it stands."
                )
                continue
            try:
                output = schema.read(text) if schema else text
            except ValueError as fault:
                if (misfits := misfits + 1) > SCHEMA_RETRIES:
                    return Ending(
                        "failed", error=Failure("schema", f"The answer does not fit the schema. {fault}")
                    )
                await state.tell_model(f"{fault}\nAnswer again with only the JSON that the schema asks for.")
                continue
            if objection := await self._objection(text, objections):
                objections += 1
                await state.tell_model(objection)
            elif not await self.check.passes(resumed=self._opening.started):
                silences = misfits = objections = 0
            elif not state.steered:
                return self._completed(output)

    def _completed(self, output: Any) -> Ending:
        """Denials that have failed the task once do not fail its resume."""
        task, before = self.state.task, self._before
        counted = len(before.denied + before.subagent_denied)
        if before.error is None or before.error.kind != "denied":
            counted = 0
        denied = len(task.denied + task.subagent_denied) - counted
        if denied > 0 and self.harness.options.fail_on_denial:
            return Ending("failed", output, Failure("denied", f"The policy denied {count(denied, 'call')}."))
        return Ending("completed", output)

    async def _objection(self, answer: str, earlier: int) -> str | None:
        """What a Stop hook wants done before the turn may end."""
        agent = self.harness.agent
        said = await self.harness.hooks.fire(
            "SubagentStop" if agent.mode == "subagent" else "Stop",
            agent.name,
            agent_type=agent.name,
            stop_hook_active=earlier > 0,
            last_assistant_message=answer,
        )
        if not said.blocked or said.halt:
            return None
        if earlier >= STOP_HOOK_RETRIES:
            raise LimitReached(f"A Stop hook sent the agent back {earlier} times: {said.reason}")
        return f"A hook does not let you stop yet: {said.reason}"


RaceRunner = Callable[[RunningTurn], Awaitable[Ending]]
"""Does the work of a turn whose options name a race. That takes other sessions, so it lies above this."""
