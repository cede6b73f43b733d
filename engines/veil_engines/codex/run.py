"""One run on a prepared thread: Codex's requests are answered, and its events are passed on."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup

from veil.core.engine import Brief, Stop, Turn
from veil.core.errors import EngineError, VeilError, ungrouped
from veil.core.events import Compacted, EngineEvent
from veil.core.messages import JsonObject, ToolCall
from veil.core.tokens import tokens
from veil_engines.child import Watchdog
from veil_engines.codex import failures, items, patches, threads
from veil_engines.codex.account import CodexAccount
from veil_engines.codex.calls import CodexCalls
from veil_engines.codex.notifications import NotificationReader
from veil_engines.codex.rollout import Rollout
from veil_engines.codex.rpc import RpcRefused
from veil_engines.codex.server import AppServer

_MOST_TOOLLESS_STEPS = 3
"""A thread with no tools and no log gives no sign of a call, so nothing else would end such a loop."""

_DROPPING = "removing oldest history item"
"""How Codex goes on when its request for a summary is too long. Up to 0.177 it says so only on stderr."""


@dataclass(slots=True)
class _CodexTurn:
    id: str | None = None
    braked: bool = False
    """A message is waiting that will end it after this step."""
    called: bool = False
    """Veil has been asked about a call, so the model has yet to see a result."""
    stopped_by: str | None = None
    """The event of the hook that ended it."""
    spoke: bool = False
    """The model was asked, and has answered."""
    ended: JsonObject | None = None


class CodexRun:
    """Each step is a Codex turn of its own, so that Codex is idle whenever Veil has something to decide.

    Codex cannot pause, but it reads waiting messages before each request, and ends the turn if a hook refuses
    them (see `hooks`). So Veil queues a message before it answers any call, and later starts a turn with
    no input. A second hook ends the turn where Codex would compact, and Veil then asks for that itself.
    """

    def __init__(
        self,
        server: AppServer,
        account: CodexAccount,
        thread: threads.CodexThread,
        turn: Turn,
        brief: Brief,
        cwd: Path,
        reader: NotificationReader,
        watchdog: Watchdog,
    ) -> None:
        self._server, self._rpc, self._account, self._thread = server, server.rpc, account, thread
        self._turn, self._brief, self._cwd, self._reader, self._watchdog = turn, brief, cwd, reader, watchdog
        self._names = {items.offered_name(tool.name): tool.name for tool in brief.tools}
        self._rollout = Rollout(thread.log, self._names)
        self._calls = CodexCalls(turn, reader, self._rollout, server.mounts)
        self._current = _CodexTurn()
        self._braking = anyio.Lock(fast_acquire=True)
        self._unanswered = 0
        self.idle = True
        """Whether Codex is known to be doing nothing."""

    async def finish(self) -> Stop:
        brief, compacted = self._brief, False
        while True:
            before = len(self._turn.history())
            step = await self._take(
                "turn/start", input=[], effort=brief.effort, outputSchema=brief.output_schema
            )
            self._measure(before)
            if step.spoke and (step.ended or {}).get("status") != "failed":
                await self._emit(*self._thread.accepted())
            if not self._goes_on(step):
                return await self._conclude(step)
            if step.spoke:
                await self._between_steps()
            elif compacted:
                message = "The conversation is too long for Codex even after a compaction."
                raise EngineError("overflow", message, context_window=self._thread.window)
            if compacted := step.stopped_by == "preCompact":
                await self._compact()

    async def interrupt(self) -> None:
        """Stop the Codex turn. Afterwards `idle` says whether that worked."""
        with anyio.move_on_after(2, shield=True), suppress(EngineError):
            if not self.idle and self._current.id:
                await self._rpc.request("turn/interrupt", threadId=self._thread.id, turnId=self._current.id)
                self.idle = True  # the answer comes once the turn has been aborted

    def _measure(self, before: int) -> None:
        """Bring the thread's size up to date with the messages that the step has added."""
        added = self._turn.history()[before:]
        counted, self._reader.context = self._reader.context, None
        if counted is not None:
            self._thread.size, added = counted, [message for message in added if message.role == "tool"]
        self._thread.size += tokens(added)

    def _goes_on(self, step: _CodexTurn) -> bool:
        if step.stopped_by is None or (step.ended or {}).get("status") == "failed":
            return False
        return step.called or not step.spoke or self._rollout.ends_in_result()

    async def _between_steps(self) -> None:
        self._reader.go_on()
        notes, self._calls.notes = self._calls.notes, []
        await threads.inject(self._server, self._thread, (), [items.note(text) for text in notes])
        try:
            with self._watchdog.paused():
                messages = await self._turn.steering()
        except VeilError:
            with suppress(VeilError):  # the first reason stands
                await self._checkpoint()
            raise
        await threads.inject(self._server, self._thread, messages)

    async def _compact(self) -> None:
        compaction = await self._take("thread/compact/start")
        if (compaction.ended or {}).get("status") != "completed":
            await self._conclude(compaction)
            raise EngineError("overflow", "Codex's model did not finish its summary of the conversation.")
        await self._emit(*self._thread.accepted())
        summary = self._rollout.take_summary()
        through = max(message.seq for message in self._turn.history())
        self._thread.compacted(summary.items if summary else [], through)
        await self._checkpoint(*([Compacted(summary.text)] if summary and summary.text else []))

    async def _conclude(self, last: _CodexTurn) -> Stop:
        ended = last.ended or {}
        if ended.get("status") == "completed" or (last.stopped_by and ended.get("status") != "failed"):
            await self._checkpoint(*self._reader.answer())
            return "done"
        result = failures.outcome(ended.get("error"), self._account.resets_at)
        if not isinstance(result, EngineError):
            await self._emit(*self._reader.answer())
            return result
        if ended.get("status") == "failed" and result.kind != "overflow":
            await self._checkpoint()
        raise result

    async def _checkpoint(self, *events: EngineEvent, going_on: bool = False) -> None:
        """Emit the events, and bind the thread if it holds just what is stored."""
        if self._reader.settled and not (self._unanswered or self._brief.ephemeral):
            events += (self._thread.checkpoint(self._reader.totals, going_on=going_on),)
        await self._emit(*events)

    async def _take(self, method: str, **params: Any) -> _CodexTurn:
        """Start a Codex turn, if a request may go out, and follow it to its end."""
        try:
            self._account.check()
            self._thread.check_fit()
        except EngineError:
            await self._checkpoint()
            raise
        await self._checkpoint(going_on=True)
        self.idle, self._current = False, (current := _CodexTurn())
        started = await self._rpc.request(method, threadId=self._thread.id, **params)
        self._began(started.get("turn", {}).get("id"))
        with ungrouped():
            async with anyio.create_task_group() as tools:
                tools.start_soon(self._server.hooks.serve, self._before_patch)
                while current.ended is None:
                    await self._handle(await self._rpc.receive(), tools)
                self.idle = True
                tools.cancel_scope.cancel()
        with self._watchdog.paused():
            await self._calls.end_step()
        await self._emit(*self._reader.end_step())
        return current

    def _began(self, turn_id: str | None) -> None:
        self._current.id = turn_id
        self._thread.open_turn = self._thread.open_turn or turn_id

    async def _handle(self, message: JsonObject, tools: TaskGroup) -> None:
        """Passes over what is left from an earlier turn."""
        params = message.get("params")
        params = params if isinstance(params, dict) else {}
        ours = self._thread.id, self._current.id
        if (params.get("threadId", ours[0]), params.get("turnId", ours[1])) != ours:
            return
        with self._watchdog.paused():
            if "id" in message:
                await self._asked(message["id"], message["method"], params, tools)
            else:
                await self._notified(message["method"], params)

    async def _notified(self, method: str, params: JsonObject) -> None:
        current = self._current
        await self._emit(*self._reader.read(method, params))
        match method, params:
            case "turn/started", {"turn": {"id": str(turn_id)}} if current.id is None:
                self._began(turn_id)
            case "turn/completed", {"turn": dict(ended)} if ended.get("id") == current.id:
                current.ended = ended
            case "hook/completed", {"run": {"eventName": str(event), "status": "stopped"}}:
                current.stopped_by = event
            case "item/started", {"item": {"type": "userMessage"}}:
                raise self._server.cannot_stop()
            case "item/started", {"item": {"type": "fileChange", "id": str(item_id)} as item}:
                self._calls.propose(item_id, item.get("changes"))
            case "item/completed", {"item": {"type": "fileChange", "id": str(item_id)} as item}:
                await self._calls.patched(item_id, item.get("status") == "completed")
            case "item/started", {"item": {"type": "reasoning" | "agentMessage"} as item}:
                current.spoke = True
                self._thread.sealed |= item["type"] == "reasoning"
                # Codex answers some calls without asking, so this may be the last chance.
                if self._thread.log and item.get("phase") != "final_answer":
                    await self._brake()
            case "account/rateLimits/updated", _:  # a step's last word
                await self._replied()

    async def _replied(self) -> None:
        if _DROPPING in str(self._rpc.stderr):
            raise EngineError("overflow", "The conversation is too long for Codex to summarise all of it.")
        self._current.spoke = True
        if self._rollout.ends_in_result():
            await self._brake()
        await self._calls.store_turned_down()
        if not self._brief.tools and self._reader.steps > _MOST_TOOLLESS_STEPS:
            raise EngineError("rejected", "The model kept calling tools where it has none.")

    async def _brake(self) -> None:
        current, message = self._current, {"type": "text", "text": "Go on."}
        async with self._braking:
            if current.braked:
                return
            with suppress(RpcRefused):  # the turn is over
                await self._rpc.request(
                    "turn/steer", threadId=self._thread.id, expectedTurnId=current.id, input=[message]
                )
            current.braked = True

    async def _before_patch(self, patch: str) -> str | None:
        self._current.called = self._current.spoke = True
        await self._brake()
        return self._calls.objection(patches.files_read(patch, self._cwd))

    async def _asked(self, request: Any, method: str, params: JsonObject, tools: TaskGroup) -> None:
        self._current.called = self._current.spoke = True
        await self._brake()
        match method, params:
            case "item/tool/call", {"callId": str(call_id), "tool": str(name), "arguments": arguments}:
                self._unanswered += 1
                call = items.tool_call(call_id, self._names.get(name, name), arguments)
                if name == items.SHELL:
                    call = replace(call, arguments=items.bash_arguments(call.arguments, self._cwd))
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

    async def _emit(self, *events: EngineEvent) -> None:
        if events:
            with self._watchdog.paused():
                await self._turn.emit(*events)
