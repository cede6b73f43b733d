"""One run on a prepared thread: Codex's requests are answered, and its events are passed on."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio
from anyio.abc import TaskGroup

from veil.core.engine import Brief, Stop, Turn
from veil.core.errors import EngineError, VeilError, ungrouped
from veil.core.events import EngineEvent
from veil.core.messages import JsonObject, Message, ToolCall
from veil_engines.child import Watchdog
from veil_engines.codex import binary, failures, items, threads
from veil_engines.codex.calls import Calls
from veil_engines.codex.feed import Feed
from veil_engines.codex.reader import Reader
from veil_engines.codex.rollout import Rollout
from veil_engines.codex.server import Server

_CLOCK_PATIENCE = 5.0
"""Codex 0.169 gives up on its clock after 10 s, so a long wait is followed by a new Codex turn."""

_MOST_TOOLLESS_STEPS = 3
"""A run with no tools has no clock to stop at, so nothing else would end such a loop."""


@dataclass(frozen=True, slots=True)
class _Pause:
    """Why Codex is stopped between two steps."""

    messages: Sequence[Message] = ()
    ending: VeilError | None = None


class Run:
    """A run is one Codex turn, or several.

    Codex asks for the time before each step (see `lockdown`), and gets it once the last step is stored and
    the limits are checked. Refusing ends the Codex turn with no request and no trace in the thread. That
    is how steering gets in ahead of the next step: refuse, inject, start again.
    """

    def __init__(
        self,
        server: Server,
        thread: threads.Thread,
        turn: Turn,
        brief: Brief,
        reader: Reader,
        watchdog: Watchdog,
    ) -> None:
        self._server, self._rpc, self._thread = server, server.rpc, thread
        self._turn, self._brief, self._reader, self._watchdog = turn, brief, reader, watchdog
        self._names = {items.offered_name(tool.name): tool.name for tool in brief.tools}
        self._calls = Calls(turn, reader, Rollout(thread.log, self._names), server.mounts)
        self._codex_turn: str | None = None
        self._steps = 0
        """How often the Codex turn has asked for the time."""
        self._pause: _Pause | None = None
        self._unanswered = 0
        self.idle = True
        """Whether Codex is known to be doing nothing."""
        self.bound = False
        """Whether the thread has been checkpointed."""

    async def finish(self) -> Stop:
        while True:
            ended = await self._codex_turn_to_its_end()
            await self._emit(*self._reader.end_step())
            if (pause := self._pause) is None:
                return await self._conclude(ended)
            notes, self._calls.notes = self._calls.notes, []
            await threads.inject(self._server, self._thread, pause.messages, notes)
            if pause.ending:
                with suppress(VeilError):  # the first reason stands
                    await self._checkpoint()
                raise pause.ending

    async def interrupt(self) -> None:
        """Stop the Codex turn. Afterwards `idle` says whether that worked."""
        with anyio.move_on_after(2, shield=True), suppress(EngineError):
            if not self.idle and self._codex_turn:
                await self._rpc.request("turn/interrupt", threadId=self._thread.id, turnId=self._codex_turn)
                self.idle = True  # the answer comes once the turn has been aborted

    async def _conclude(self, ended: JsonObject) -> Stop:
        if ended.get("status") == "completed":
            await self._checkpoint(*self._reader.answer())
            return "done"
        result = failures.outcome(ended.get("error"), self._reader.resets_at)
        if not isinstance(result, EngineError):
            await self._emit(*self._reader.answer())
            return result
        if ended.get("status") == "failed" and result.kind != "overflow":
            await self._checkpoint()
        raise result

    async def _checkpoint(self, *events: EngineEvent) -> None:
        """Emit the events, and bind the thread if it holds just what is stored."""
        level = self._reader.settled and not (self._unanswered or self._brief.ephemeral)
        if level:
            self._thread.totals, self._thread.first_turn = self._reader.totals, None
        await self._emit(*events, *([self._thread.checkpoint()] if level else []))
        self.bound = level

    async def _codex_turn_to_its_end(self) -> JsonObject:
        self.idle, self._codex_turn, self._steps, self._pause = False, None, 0, None
        started = await self._rpc.request(
            "turn/start",
            threadId=self._thread.id,
            input=[],
            effort=self._brief.effort,
            outputSchema=self._brief.output_schema,
        )
        self._codex_turn = started.get("turn", {}).get("id")
        self._thread.first_turn = self._thread.first_turn or self._codex_turn
        feed = Feed(self._rpc, self._thread.id, self._codex_turn)
        ended: JsonObject = {}
        with ungrouped():
            async with anyio.create_task_group() as tools:
                while not ended:
                    method, params, request = await feed.next()
                    with self._watchdog.paused():
                        if request is None:
                            ended = await self._notified(method, params)
                        else:
                            await self._asked(request, method, params, tools)
                self.idle = True
                tools.cancel_scope.cancel()
        return ended

    async def _notified(self, method: str, params: JsonObject) -> JsonObject:
        """Returns the Codex turn if it has ended, and else an empty object."""
        match method, params:
            case "turn/completed", {"turn": dict(ended)} if ended.get("id") == self._codex_turn:
                return ended
            case "item/started", {"item": {"type": "fileChange", "id": str(item_id)} as item}:
                self._calls.propose(item_id, item.get("changes"))
            case "item/completed", {"item": {"type": "fileChange", "id": str(item_id)} as item}:
                await self._calls.patched(item_id, item.get("status") == "completed")
            case _:
                await self._emit(*self._reader.read(method, params))
                if not self._brief.tools and self._reader.steps > _MOST_TOOLLESS_STEPS:
                    raise EngineError("rejected", "The model kept calling tools where it has none.")
        return {}

    async def _asked(self, request: Any, method: str, params: JsonObject, tools: TaskGroup) -> None:
        match method, params:
            case "currentTime/read", _:
                await self._tell_time(request)
            case _ if not self._steps:
                raise EngineError(
                    "unsupported",
                    f"Codex {self._server.version} does not stop between steps, so Veil cannot hold it to "
                    f"its limits. Use Codex {binary.tested_range()}.",
                )
            case "item/tool/call", {"callId": str(call_id), "tool": str(name), "arguments": arguments}:
                self._unanswered += 1
                call = items.tool_call(call_id, self._names.get(name, name), arguments)
                tools.start_soon(self._answer_call, request, call)
            case "item/fileChange/requestApproval", {"itemId": str(item_id)}:
                accepted = await self._calls.authorize(item_id)
                await self._rpc.send(id=request, result={"decision": "accept" if accepted else "decline"})
            case _:
                await self._rpc.refuse(request)

    async def _answer_call(self, request: Any, call: ToolCall) -> None:
        with self._watchdog.paused():
            result = await self._calls.run(call)
        self._unanswered -= 1
        await self._rpc.send(id=request, result=items.tool_answer(result))

    async def _tell_time(self, request: Any) -> None:
        self._steps += 1
        if self._steps > 1 and not (self._unanswered or self._pause):
            self._pause = await self._between_steps()
        if self._pause:
            await self._rpc.refuse(request)
        else:
            await self._rpc.send(id=request, result={"currentTimeAt": int(time.time())})

    async def _between_steps(self) -> _Pause | None:
        began = anyio.current_time()
        await self._calls.end_step()
        await self._emit(*self._reader.end_step())
        self._reader.go_on()
        try:
            messages = await self._turn.steering()
        except VeilError as error:
            return _Pause(ending=error)
        late = anyio.current_time() - began > _CLOCK_PATIENCE
        return _Pause(messages) if messages or self._calls.notes or late else None

    async def _emit(self, *events: EngineEvent) -> None:
        if events:
            with self._watchdog.paused():
                await self._turn.emit(*events)
