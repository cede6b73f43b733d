"""Takes Claude's tool calls through Veil's gate, and holds the model back until their results are stored."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, assert_never

import anyio

from veil.core.engine import Turn
from veil.core.messages import JsonObject, ToolCall, ToolResult
from veil_engines.child import Watchdog
from veil_engines.claude import transcript
from veil_engines.claude.inbox import CliRequest
from veil_engines.claude.process import ClaudeProcess
from veil_engines.claude.toolset import FURTHER_QUESTION


class Diverged(Exception):
    """The CLI would show the model something other than what is stored, so it must start again."""


@dataclass(slots=True)
class _PendingCall:
    call: ToolCall
    runner: Literal["veil", "claude"] | None = None
    settled: anyio.Event = field(default_factory=anyio.Event)
    """Its result is committed."""


def _decision(decision: str, **more: object) -> JsonObject:
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": decision, **more}}


def _denial(reason: str) -> JsonObject:
    return _decision("deny", permissionDecisionReason=reason)


class ClaudeCalls:
    """The calls of one run."""

    def __init__(self, turn: Turn, process: ClaudeProcess, watchdog: Watchdog) -> None:
        self._turn, self._process, self._watchdog = turn, process, watchdog
        self._open: dict[str, _PendingCall] = {}
        self._committed: defaultdict[str, anyio.Event] = defaultdict(anyio.Event)
        self._context: list[str] = []
        self._diverged = False
        self._answered: list[str] = []

    def take_answered(self) -> list[str]:
        """Once after each step, the ids of its calls, if their results are the last thing in the store."""
        answered, self._answered = self._answered, []
        return answered

    def committed(self, calls: list[ToolCall]) -> None:
        """These calls are in the store, so they may run."""
        for call in calls:
            # Some gateways number their calls from zero in each reply. The CLI drops such a repeat.
            self._diverged |= call.id in self._process.call_ids
            self._process.call_ids.add(call.id)
            self._open[call.id] = _PendingCall(call)
            self._committed[call.id].set()

    async def answer(self, request: CliRequest) -> None:
        match request.topic:
            case "before_tool":
                request.answer = await self._before(request.given)
            case "confirm":
                # The CLI asks again about paths that it thinks sensitive. The gate has had the last word.
                request.answer = {"allowed": (await self._find(request.given)).runner is not None}
            case "call":
                request.result = await self._serve(await self._find(request.given))
            case "after_tools":
                request.answer = await self._after()
            case other:
                assert_never(other)
        request.answered.set()

    async def observe(self, result: ToolResult) -> None:
        """Commit a result of the CLI's making: a native tool's, or its refusal of a bad call."""
        entry = self._open.get(result.call_id)
        if entry is None or entry.runner == "veil" or entry.settled.is_set():
            return
        with self._watchdog.paused():
            if entry.runner is None and await self._overruled(entry):
                self._diverged = True
                entry.settled.set()
                return
            shown = await self._turn.observe(entry.call, result)
            for further in self._further(entry):
                await self._turn.observe(further.call, replace(result, call_id=further.call.id))
                further.settled.set()
        # The PostToolUse hook cannot do this job: it gets no text, and it misses failed calls (2.1.358).
        if result.text not in shown.text or shown.images != result.images:
            self._diverged = True
        elif added := shown.text.replace(result.text, "", 1).strip():
            self._context.append(added)
        entry.settled.set()

    async def _overruled(self, entry: _PendingCall) -> bool:
        """Store a better result for a call that the CLI has refused before any hook has run (2.1.358).

        Its Edit takes no notebook, and Veil's does. It also says whether a text is in a file, where the
        model must get the gate's word if that file is hidden.
        """
        call, spec = entry.call, self._process.tools.specs.get(entry.call.name)
        path = call.arguments.get("path")
        if spec is None or not isinstance(path, str) or "\0" in path:
            return False
        hidden = spec.hidden is not None and spec.hidden(Path(path))
        if hidden or (call.name == "edit_file" and path.lower().endswith(".ipynb")):
            await self._run(entry)
        return entry.runner is not None

    def _further(self, entry: _PendingCall) -> list[_PendingCall]:
        """The other questions that Claude has asked in the same call."""
        return [each for id, each in self._open.items() if id.startswith(entry.call.id + FURTHER_QUESTION)]

    async def _serve(self, entry: _PendingCall) -> ToolResult:
        asked = [entry, *self._further(entry)]
        results = [await self._run(each) for each in asked]
        if len(results) == 1:
            return results[0]
        pairs = zip(asked, results, strict=True)
        text = "\n\n".join(f"{each.call.arguments.get('question')}\n{result.text}" for each, result in pairs)
        return ToolResult(entry.call.id, text, is_error=all(result.is_error for result in results))

    async def _find(self, given: JsonObject) -> _PendingCall:
        """The CLI starts on a call while the reply is still streaming, so this waits for the commit."""
        call_id = str(given.get("tool_use_id"))
        await self._committed[call_id].wait()
        return self._open[call_id]

    async def _run(self, entry: _PendingCall) -> ToolResult:
        if entry.runner or entry.settled.is_set():
            return ToolResult(entry.call.id, "This call has been made already.", is_error=True)
        entry.runner = "veil"
        with self._watchdog.paused():
            result = await self._turn.call_tool(entry.call)
        entry.settled.set()
        return result

    async def _before(self, given: JsonObject) -> JsonObject:
        entry = await self._find(given)
        name, written = str(given.get("tool_name")), given.get("tool_input")
        await self._await_earlier(entry)
        if name in self._process.tools.served:
            return _decision("allow")  # `call_tool` gates it
        if name not in self._process.tools.natives or not isinstance(written, dict):
            return _denial(f"{name} is not available.")
        # The hook has the input that the tool will run with, where the reply has what the model wrote.
        [call] = self._process.tools.stored(entry.call.id, name, written)
        with self._watchdog.paused():
            verdict = await self._turn.authorize(call)
        if not verdict.allowed:
            entry.settled.set()
            return _denial(verdict.reason)
        entry.call, entry.runner = call, "claude"
        if name in ("Write", "Edit"):
            self._process.will_write(verdict.arguments["path"])
        return _decision(
            "allow", updatedInput=self._process.tools.rewritten(name, written, verdict.arguments)
        )

    async def _await_earlier(self, entry: _PendingCall) -> None:
        """The CLI moves on before Veil has seen a native result, and so before its post-hooks have run."""
        for earlier in list(self._open.values()):
            if earlier is entry:
                return
            if earlier.runner == "claude" and not (self._parallel(earlier) and self._parallel(entry)):
                await earlier.settled.wait()

    def _parallel(self, entry: _PendingCall) -> bool:
        spec = self._process.tools.specs.get(entry.call.name)
        return spec is not None and spec.parallel

    async def _after(self) -> JsonObject:
        for entry in list(self._open.values()):
            await entry.settled.wait()
        answered = [call_id for call_id in self._open if FURTHER_QUESTION not in call_id]
        self._open.clear()
        self._committed.clear()
        with self._watchdog.paused():
            steering = await self._turn.steering()
        if self._diverged:
            raise Diverged
        self._answered = [] if steering or self._context else answered
        if steering:
            # Written ahead of the hook's answer, it joins the next request.
            tools = self._process.tools
            await self._process.send(
                [block for each in steering for block in transcript.content(each, tools)]
            )
        context, self._context = "\n\n".join(self._context), []
        if not context:
            return {}
        return {"hookSpecificOutput": {"hookEventName": "PostToolBatch", "additionalContext": context}}
