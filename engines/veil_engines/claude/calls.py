"""Takes Claude's tool calls through Veil's gate, and holds the model back until their results are stored."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, assert_never

import anyio

from veil.core.engine import Turn
from veil.core.messages import JsonObject, ToolCall, ToolResult
from veil_engines.child import Watchdog
from veil_engines.claude import transcript
from veil_engines.claude.inbox import Request
from veil_engines.claude.link import Link
from veil_engines.claude.toolset import PREFIX, QUESTION, TWINS, stored


class Diverged(Exception):
    """The CLI would show the model something other than what is stored, so it must start again."""


@dataclass(slots=True)
class _Open:
    call: ToolCall
    runner: Literal["veil", "claude"] | None = None
    settled: anyio.Event = field(default_factory=anyio.Event)
    """Its result is committed."""


def _decision(decision: str, **more: object) -> JsonObject:
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": decision, **more}}


def _denial(reason: str) -> JsonObject:
    return _decision("deny", permissionDecisionReason=reason)


def _mcp_result(result: ToolResult) -> JsonObject:
    images = [{"type": "image", "mimeType": image.media_type, "data": image.data} for image in result.images]
    text = [{"type": "text", "text": result.text}] if result.text else []
    return {"content": [*text, *images], "isError": result.is_error}


class Calls:
    """The calls of one run."""

    def __init__(self, turn: Turn, link: Link, watchdog: Watchdog) -> None:
        self._turn, self._link, self._watchdog = turn, link, watchdog
        self._open: dict[str, _Open] = {}
        self._committed: defaultdict[str, anyio.Event] = defaultdict(anyio.Event)
        self._context: list[str] = []
        self._diverged = False

    def committed(self, calls: list[ToolCall]) -> None:
        """These calls are in the store, so they may run."""
        for call in calls:
            # Some gateways number their calls from zero in each reply. The CLI drops such a repeat.
            self._diverged |= call.id in self._link.call_ids
            self._link.call_ids.add(call.id)
            self._open[call.id] = _Open(call)
            self._committed[call.id].set()

    async def answer(self, request: Request) -> None:
        match request.topic:
            case "before_tool":
                request.answer = await self._before(request.given)
            case "confirm":
                # The CLI asks again about paths that it thinks sensitive. The gate has had the last word.
                request.answer = {"allowed": (await self._find(request.given)).runner is not None}
            case "call":
                request.answer = _mcp_result(await self._run(await self._find(request.given)))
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
            if entry.runner is None and not await self._may_learn(entry.call):
                self._diverged = True
                entry.settled.set()
                return
            shown = await self._turn.observe(entry.call, result)
        # The PostToolUse hook cannot do this job: it gets no text, and it misses failed calls (2.1.358).
        if result.text not in shown.text or shown.images != result.images:
            self._diverged = True
        elif added := shown.text.replace(result.text, "", 1).strip():
            self._context.append(added)
        entry.settled.set()

    async def _may_learn(self, call: ToolCall) -> bool:
        """The CLI refuses an edit whose text is not in the file before any hook has run (2.1.358).

        Of a hidden file, the model must get the gate's word instead.
        """
        hidden = next((spec.hidden for spec in self._turn.brief.tools if spec.name == call.name), None)
        path = call.arguments.get("path")
        if hidden is None or not isinstance(path, str) or "\0" in path or not hidden(Path(path)):
            return True
        return (await self._turn.authorize(call)).allowed

    async def _find(self, given: JsonObject) -> _Open:
        """The CLI starts on a call while the reply is still streaming, so this waits for the commit."""
        call_id = str(given.get("tool_use_id"))
        await self._committed[call_id].wait()
        return self._open[call_id]

    async def _run(self, entry: _Open) -> ToolResult:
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
        if name.startswith(PREFIX):
            return _decision("allow")  # `call_tool` gates it
        if name not in self._link.tools.natives or not isinstance(written, dict):
            return _denial(f"{name} is not available.")
        if name == QUESTION:
            result = await self._run(entry)
            if result.is_error:
                return _denial(result.text)
            answers = {question["question"]: result.text for question in written["questions"]}
            return _decision("allow", updatedInput=written | {"answers": answers})
        # The hook has the input that the tool will run with, where the reply has what the model wrote.
        call = stored(entry.call.id, name, written)
        with self._watchdog.paused():
            verdict = await self._turn.authorize(call)
        if not verdict.allowed:
            entry.settled.set()
            return _denial(verdict.reason)
        entry.call, entry.runner = call, "claude"
        if name in ("Write", "Edit"):
            self._link.will_write(verdict.arguments["path"])
        return _decision("allow", updatedInput=TWINS[name].rewritten(written, verdict.arguments))

    async def _await_earlier(self, entry: _Open) -> None:
        """The CLI moves on before Veil has seen a native result, and so before its post-hooks have run."""
        for earlier in list(self._open.values()):
            if earlier is entry:
                return
            if earlier.runner == "claude" and not (self._parallel(earlier) and self._parallel(entry)):
                await earlier.settled.wait()

    def _parallel(self, entry: _Open) -> bool:
        spec = self._link.tools.specs.get(entry.call.name)
        return spec is not None and spec.parallel

    async def _after(self) -> JsonObject:
        for entry in list(self._open.values()):
            await entry.settled.wait()
        self._open.clear()
        self._committed.clear()
        with self._watchdog.paused():
            steering = await self._turn.steering()
        if self._diverged:
            raise Diverged
        if steering:
            # Written ahead of the hook's answer, it joins the next request.
            tools = self._link.tools
            await self._link.send([block for each in steering for block in transcript.content(each, tools)])
        context, self._context = "\n\n".join(self._context), []
        if not context:
            return {}
        return {"hookSpecificOutput": {"hookEventName": "PostToolBatch", "additionalContext": context}}
