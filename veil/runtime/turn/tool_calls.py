"""The life of a tool call: stored, gated, run at most once, and always answered."""

import math
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from veil.core.asking import Postponed, asked_about
from veil.core.errors import ChainExhausted, VeilError
from veil.core.events import ToolFinished, ToolOutput, ToolStarted
from veil.core.messages import JsonObject, Message, ToolCall, ToolResult
from veil.core.tasks import Denial
from veil.core.tools import Tool, ToolSpec, Verdict
from veil.gate.paths import locate
from veil.runtime.turn.harness import Harness
from veil.runtime.turn.limits import LoopDetector
from veil.runtime.turn.state import TurnState

MOST_AT_ONCE = 16
"""Calls of one run, each of which may start a program. Subagents have their own limit."""
_CUT_SHORT = (
    "This call was interrupted while it ran. It may have had some effect, so check before repeating it."
)
NOT_RUN = "This call was interrupted before it started. It did not run."
_NOT_OPEN = "This call has been answered already, and was not run again."


class ToolCalls:
    """The calls of one run that are stored and not yet answered.

    Those that a user's command makes are not `recorded` in the conversation, and nor are their results.
    """

    def __init__(
        self, state: TurnState, harness: Harness, loops: LoopDetector, *, recorded: bool = True
    ) -> None:
        self._recorded = recorded
        self._state, self._log, self._harness, self._loops = state, state.log, harness, loops
        self._open: dict[str, ToolCall] = {}
        self._started: dict[str, Verdict] = {}
        self._begun_before: set[str] = set()
        self._queue: list[tuple[anyio.Event, bool]] = []
        self._asking = anyio.Lock(fast_acquire=True)
        self._slots = anyio.Semaphore(MOST_AT_ONCE, fast_acquire=True)
        self._ended_by: VeilError | None = None

    def stored(self, calls: Iterable[ToolCall]) -> None:
        self._open.update((call.id, call) for call in calls)

    def carried_over(self, calls: Sequence[ToolCall]) -> None:
        """They were stored by an earlier run, which may have begun the resumable ones."""
        self.stored(calls)
        tools = ((call.id, self._harness.toolbox.get(call.name)) for call in calls)
        self._begun_before = {id for id, tool in tools if tool is not None and tool.spec.resumable}

    async def run(self, call: ToolCall) -> ToolResult:
        tool = self._harness.toolbox.get(call.name)
        slot = nullcontext() if tool is not None and tool.spec.resumable else self._slots
        async with self._in_order(parallel=tool is not None and tool.spec.parallel), slot:
            verdict = await self._admit(call, tool)
            if tool is None or not verdict.allowed:
                return _refusal(call, verdict)

            def progress(text: str) -> None:
                self._log.publish(ToolOutput(call.id, self._state.redact(text)))

            return await self._answer(call, await self._harness.gate.run(call, tool, verdict, progress))

    async def authorize(self, call: ToolCall) -> Verdict:
        async with self._in_order(parallel=True):  # the CLI orders its own tools
            return await self._admit(call, self._harness.toolbox.get(call.name), twin=True)

    async def observe(self, call: ToolCall, result: ToolResult) -> ToolResult:
        """A CLI may answer a call itself, with an error, without having asked first."""
        if call.id not in self._open:
            return result
        verdict = self._started.get(call.id) or Verdict(True, call.arguments)
        return await self._answer(call, await self._harness.gate.observe(call, verdict, result))

    async def close(self) -> None:
        """Answer what is still open, except a call that waits for a person.

        A task that is stopped also keeps its resumable calls, or its model would start their work anew.
        """
        suspended = self._state.task.pending if self._state.suspended else None
        request = self._ended_by.request if isinstance(self._ended_by, Postponed) else suspended
        waiting = request and asked_about(request)
        cancelled = anyio.current_effective_deadline() == -math.inf and self._harness.agent.mode != "chat"
        paused = waiting or cancelled or isinstance(self._ended_by, ChainExhausted)
        for call in [call for call in self._open.values() if call.id != waiting]:
            tool = self._harness.toolbox.get(call.name)
            if paused and tool is not None and tool.spec.resumable:
                continue
            text = _CUT_SHORT if call.id in self._started or call.id in self._begun_before else NOT_RUN
            await self._answer(call, ToolResult(call.id, text, is_error=True))

    @asynccontextmanager
    async def _in_order(self, parallel: bool) -> AsyncIterator[None]:
        """Wait for the calls that came earlier, unless both they and this one change nothing."""
        earlier = [done for done, harmless in self._queue if not (harmless and parallel)]
        place = anyio.Event(), parallel
        self._queue.append(place)
        try:
            for done in earlier:
                await done.wait()
            yield
        except VeilError as error:
            self._ended_by = self._ended_by or error
            raise
        finally:
            self._queue.remove(place)
            place[0].set()

    async def _admit(self, call: ToolCall, tool: Tool | None, *, twin: bool = False) -> Verdict:
        """A refusal is stored as the result. An allowed call counts as started."""
        if call.id not in self._open or call.id in self._started:
            return Verdict(False, call.arguments, _NOT_OPEN, invalid=True)
        async with self._asking:  # one question at a time
            if self._ended_by is not None:
                raise self._ended_by
            await self._harness.heed_choices()
            verdict = await self._harness.gate.authorize(call, tool, twin=twin)
        if not verdict.allowed:
            denial = None if verdict.invalid else Denial(self._open[call.id], verdict.reason)
            await self._answer(call, _refusal(call, verdict), denial)
            return verdict
        if tool is not None and not tool.spec.parallel:
            await self._snapshot(tool.spec, verdict.arguments)
            await self._log.commit()  # the lease may have gone while a hook or the user took time
        await checkpoint_if_cancelled()
        self._started[call.id] = verdict
        self._log.publish(ToolStarted(replace(call, arguments=verdict.arguments)))
        return verdict

    async def _snapshot(self, spec: ToolSpec, arguments: JsonObject) -> None:
        """Before the turn's first call that can write."""
        recording = self._state.recording
        if spec.effect == "write":
            path = str(arguments.get(spec.subject or "", ""))
            await recording.before_change(locate(path, self._state.request.place.cwd).real)
        elif not recording.is_ready and await self._harness.gate.may_write(spec, arguments):
            await recording.before_change()

    async def _answer(self, call: ToolCall, result: ToolResult, denial: Denial | None = None) -> ToolResult:
        state, messages = self._state, [Message("tool", (result,))] if self._recorded else []
        if denial is None:
            await self._log.commit(*messages)
        else:
            state.change(denied=(*state.task.denied, denial))
            await state.save(*messages)
        call = self._open.pop(call.id, call)
        self._started.pop(call.id, None)
        self._loops.saw(call, result)
        self._log.publish(ToolFinished(call, result))
        return result


def _refusal(call: ToolCall, verdict: Verdict) -> ToolResult:
    return ToolResult(call.id, f"{verdict.reason}\n\n{verdict.context}".strip(), is_error=True)
