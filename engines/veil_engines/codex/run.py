"""One run on a prepared thread: Codex's requests are answered by Veil's gate, and its events are stored."""

import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import anyio
from anyio.abc import TaskGroup

from veil.core.engine import Brief, Stop, Turn
from veil.core.errors import EngineError, VeilError, sole
from veil.core.events import EngineEvent
from veil.core.messages import JsonObject, Message, ToolCall, ToolResult
from veil_engines.child import Watchdog
from veil_engines.codex import binary, failures, items, patches, threads
from veil_engines.codex.reader import Reader
from veil_engines.codex.server import Server

_CLOCK_PATIENCE = 5.0
"""Codex 0.169 gives up on its clock after 10 s. A longer pause is ended by a new Codex turn."""


@dataclass(slots=True)
class _Pause:
    """Why Codex was stopped between two steps."""

    messages: list[Message] = field(default_factory=list)
    ending: VeilError | None = None


class Run:
    """A run is one Codex turn, or several.

    Codex asks for the time before each step (see `lockdown`), and the run's limits are checked before it
    gets it. Refusing ends the Codex turn with no request and no trace in the thread. That is how steering
    gets in ahead of the next step: refuse, inject, start again.
    """

    def __init__(
        self, server: Server, thread: threads.Thread, turn: Turn, brief: Brief, reader: Reader, dog: Watchdog
    ) -> None:
        self._server, self._rpc, self._thread = server, server.rpc, thread
        self._turn, self._brief, self._reader, self._watchdog = turn, brief, reader, dog
        self._names = {items.offered_name(tool.name): tool.name for tool in brief.tools}
        self._codex_turn: str | None = None
        self._steps = 0
        """How often the Codex turn has asked for the time."""
        self._pause: _Pause | None = None
        self._running = 0
        """Calls that have no result yet."""
        self._proposed: dict[str, Any] = {}
        self._accepted: dict[str, list[patches.Change]] = {}
        self._notes: list[str] = []
        """What Codex's own answer to a patch leaves unsaid."""
        self.idle = True
        """Whether Codex is known to be doing nothing."""
        self.bound = False
        """Whether the thread has been checkpointed."""

    async def finish(self) -> Stop:
        while True:
            self._pause = None
            ended = await self._codex_turn_to_its_end()
            await self._emit(*self._reader.end_step())
            if (pause := self._paused()) is None:
                return await self._conclude(ended)
            await threads.inject(self._server, self._thread, pause.messages, self._notes)
            self._notes = []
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

    def _paused(self) -> _Pause | None:
        return self._pause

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
        self._thread.totals = self._reader.totals
        level = self._reader.settled and not (self._running or self._brief.ephemeral)
        await self._emit(*events, *([self._thread.checkpoint()] if level else []))
        self.bound = level

    async def _codex_turn_to_its_end(self) -> JsonObject:
        self.idle, self._codex_turn, self._steps = False, None, 0
        started = await self._rpc.request(
            "turn/start",
            threadId=self._thread.id,
            input=[],
            effort=self._brief.effort,
            outputSchema=self._brief.output_schema,
        )
        self._codex_turn = started.get("turn", {}).get("id")
        try:
            async with anyio.create_task_group() as tools:
                while (ended := await self._handle(await self._rpc.receive(), tools)) is None:
                    pass
                self.idle = True
                tools.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise sole(group) from None
        return ended

    async def _handle(self, message: JsonObject, tools: TaskGroup) -> JsonObject | None:
        """Returns the Codex turn, once it has ended."""
        method, params = message["method"], message.get("params")
        params = params if isinstance(params, dict) else {}
        ours = self._thread.id, self._codex_turn
        if (params.get("threadId", ours[0]), params.get("turnId", ours[1])) != ours:
            return None  # left over from an earlier turn
        self._watchdog.feed()
        if "id" in message:
            await self._answer(message["id"], method, params, tools)
            return None
        match method, params:
            case "turn/completed", {"turn": dict(ended)} if ended.get("id") == self._codex_turn:
                return ended
            case "item/started", {"item": {"type": "fileChange", "id": str(item_id)} as item}:
                self._proposed[item_id] = item.get("changes")
            case "item/completed", {"item": {"type": "fileChange", "id": str(item_id)} as item}:
                await self._patched(item_id, item.get("status") == "completed")
            case _:
                await self._emit(*self._reader.read(method, params))
        return None

    async def _answer(self, request: Any, method: str, params: JsonObject, tools: TaskGroup) -> None:
        match method, params:
            case "currentTime/read", _:
                await self._between_steps(request)
            case "item/tool/call", {"callId": str(call_id), "tool": str(name), "arguments": arguments}:
                call = items.tool_call(call_id, self._names.get(name, name), arguments)
                await self._announce(call)
                tools.start_soon(self._call, request, call)
            case "item/fileChange/requestApproval", {"itemId": str(item_id)}:
                # Codex asks again if the patch fails in its sandbox.
                accepted = item_id in self._accepted or await self._authorize(item_id)
                await self._rpc.send(id=request, result={"decision": "accept" if accepted else "decline"})
            case _:
                await self._refuse(request)

    async def _between_steps(self, request: Any) -> None:
        self._steps += 1
        if self._steps > 1 and not self._running:
            began = anyio.current_time()
            await self._emit(*self._reader.end_step())
            self._reader.go_on()
            try:
                with self._watchdog.paused():
                    pause = _Pause(list(await self._turn.steering()))
            except VeilError as error:
                pause = _Pause(ending=error)
            if pause != _Pause() or self._notes or anyio.current_time() - began > _CLOCK_PATIENCE:
                self._pause = pause
        if self._pause:
            await self._refuse(request)
        else:
            await self._rpc.send(id=request, result={"currentTimeAt": int(time.time())})

    async def _announce(self, call: ToolCall) -> None:
        if not self._steps:
            raise EngineError(
                "unsupported",
                f"Codex {self._server.version} does not stop between steps, so Veil cannot hold it to its "
                f"limits. Use Codex {binary.tested_range()}.",
            )
        self._running += 1
        await self._emit(self._reader.calling(call))

    async def _call(self, request: Any, call: ToolCall) -> None:
        with self._watchdog.paused():
            result = await self._turn.call_tool(call)
        self._running -= 1
        await self._rpc.send(id=request, result=items.tool_answer(result))

    async def _authorize(self, item_id: str) -> bool:
        """Whether the gate allows every change of a patch, exactly as it stands."""
        try:
            changes = patches.changes(item_id, self._proposed.pop(item_id, None) or ())
        except (ValueError, TypeError, OSError) as error:
            self._notes.append(f"The patch was not applied: {error}. Use write_file or edit_file.")
            return False
        for index, change in enumerate(changes):
            call = change.call
            await self._announce(call)
            with self._watchdog.paused():
                verdict = await self._turn.authorize(call)
            if verdict.allowed and call.arguments.items() <= verdict.arguments.items():
                continue
            if verdict.allowed:
                reason = f"A hook rewrites this change, and a patch cannot be rewritten. Use {call.name}."
            else:
                reason = verdict.reason
                self._running -= 1  # the refusal is its result
            text = f"No part of the patch was applied. {reason}"
            self._notes.append(text)
            for allowed in changes[: index + verdict.allowed]:
                await self._observe(ToolResult(allowed.call.id, text, is_error=True), allowed.call)
            return False
        self._accepted[item_id] = changes
        return True

    async def _patched(self, item_id: str, applied: bool) -> None:
        changes = self._accepted.pop(item_id, None)
        if applied and changes is None:
            raise EngineError(
                "unsupported", "Codex applied a patch without asking. Set native_tools to false for it."
            )
        for change in changes or ():
            result = ToolResult(change.call.id, change.outcome, diff=change.diff)
            if not applied:
                text = "The patch failed, perhaps in part. Read the file before you go on."
                result = replace(result, text=text, is_error=True, diff=None)
            await self._observe(result, change.call)

    async def _observe(self, result: ToolResult, call: ToolCall) -> None:
        with self._watchdog.paused():
            shown = await self._turn.observe(call, result)
        self._running -= 1
        if shown.text != result.text:
            self._notes.append(shown.text)

    async def _refuse(self, request: Any) -> None:
        await self._rpc.send(id=request, error={"code": -32601, "message": "Veil does not allow this."})

    async def _emit(self, *events: EngineEvent) -> None:
        if events:
            with self._watchdog.paused():
                await self._turn.emit(*events)
