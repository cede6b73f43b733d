"""Finds out by trial whether a CLI's request was refused for a tool's schema or for its size."""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from veil.core.engine import Stop, Turn
from veil.core.errors import EngineError, VeilError
from veil.core.events import EngineEvent, QuotaReported, Used
from veil.core.messages import JsonObject, Message, Notice, ToolCall, ToolResult, user_message
from veil.core.tokens import tokens
from veil.core.tools import ToolSpec, Verdict

Run = Callable[[Turn], Awaitable[Stop]]

_LONG_HISTORY = 20_000
"""In tokens. With the CLI's own prompt, less than this fits any window that a CLI can work in."""
_MODERATION = re.compile(r"content[ _](filter|policy)|usage polic|moderation|data_inspection", re.IGNORECASE)


def is_mendable(error: EngineError) -> bool:
    """Whether to try the request in another form. None may be used to get past moderation."""
    return error.kind == "rejected" and not _MODERATION.search(str(error))


class RefusalProbes:
    """Each probe is one short question with the turn's prompt and tools. What works holds from then on."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._schemas_in_words = False

    def offered(self, tools: tuple[ToolSpec, ...]) -> tuple[ToolSpec, ...]:
        """The tools as the engine must offer them."""
        return tuple(map(_with_schema_in_words, tools)) if self._schemas_in_words else tools

    async def run(self, turn: Turn, run: Run) -> Stop:
        """`run` makes the engine's own repairs, and raises the refusal if none helps."""
        try:
            return await run(turn)
        except EngineError as error:
            if not is_mendable(error):
                raise
            refusal = error
        long = tokens(turn.history()) >= _LONG_HISTORY
        foreign = not self._schemas_in_words and any(tool.effect == "unknown" for tool in turn.brief.tools)
        if (long or foreign) and await _Probe(turn).is_answered(run):
            if long:
                raise EngineError("overflow", f"{refusal} It takes the same request with a short history.")
        elif foreign and await self._takes_schemas_in_words(turn, run):
            text = f"{self._title}'s request was refused, so MCP and Python tools now describe their"
            await turn.emit(Notice("warning", f"{text} arguments in words. It said: {refusal}"))
            return await self.run(turn, run)
        raise refusal

    async def _takes_schemas_in_words(self, turn: Turn, run: Run) -> bool:
        self._schemas_in_words, answered = True, False
        try:
            answered = await _Probe(turn).is_answered(run)
        finally:
            self._schemas_in_words = answered
        return answered


def _with_schema_in_words(tool: ToolSpec) -> ToolSpec:
    """A CLI does not say which tool is meant. Calls are still checked against the real schema."""
    if tool.effect != "unknown":
        return tool
    words = f"Its arguments follow this JSON Schema: {json.dumps(tool.parameters, ensure_ascii=False)}"
    anything = {"type": "object", "properties": {}, "additionalProperties": True}
    return replace(tool, description=f"{tool.description}\n\n{words}", parameters=anything)


class _Answered(VeilError):
    """Ends a probe that would go on to a second step."""


class _Probe:
    """Implements `Turn`. It runs no tool, and only its cost reaches the real turn."""

    binding = None

    def __init__(self, turn: Turn) -> None:
        self.brief = replace(turn.brief, ephemeral=True, output_schema=None)
        self._turn, self._history = turn, [replace(user_message("Reply with the word OK."), seq=1)]

    async def is_answered(self, run: Run) -> bool:
        try:
            await run(self)
        except _Answered:
            pass
        except EngineError as error:
            if error.kind != "rejected":
                raise
            return False
        return True

    def history(self) -> Sequence[Message]:
        return self._history

    def unseen(self) -> Sequence[Message]:
        return self._history

    async def journal(self) -> Sequence[JsonObject]:
        return ()

    async def steering(self) -> Sequence[Message]:
        raise _Answered

    async def emit(self, *events: EngineEvent) -> None:
        spent = [replace(event, steps=0) for event in events if isinstance(event, Used)]
        await self._turn.emit(*spent, *(event for event in events if isinstance(event, QuotaReported)))

    async def call_tool(self, call: ToolCall) -> ToolResult:
        return ToolResult(call.id, "Not run.", is_error=True)

    async def authorize(self, call: ToolCall) -> Verdict:
        return Verdict(False, call.arguments, "Not run.")

    async def observe(self, call: ToolCall, result: ToolResult) -> ToolResult:
        return result
