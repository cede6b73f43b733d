"""Puts one reply together from the events of its stream, in either wire format."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from veil.core.engine import Stop
from veil.core.errors import EngineError
from veil.core.events import ReasoningDelta, Said, TextDelta
from veil.core.messages import JsonObject, Reasoning, Text, ToolCall
from veil.core.tools import ToolSpec
from veil.core.usage import Usage
from veil_engines.openai.failures import failure
from veil_engines.openai.tool_calls import CallAssembler, mended, with_decoded_arguments

Delta = TextDelta | ReasoningDelta
_T = TypeVar("_T", dict[str, Any], list[Any], str, int)

_decode = json.JSONDecoder(parse_constant=lambda name: None).decode
_OPENING, _CLOSING = "<think>", "</think>"


def typed(value: Any, kind: type[_T]) -> _T:
    """The value, or the empty one of its kind in place of null. A server may fill a field with anything."""
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise ValueError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value


class StreamedReply(ABC):
    """Feed it with `add`. Once it is `finished`, `said` gives what to store."""

    def __init__(self) -> None:
        self.finished = False
        """The server has said why the reply ends."""
        self.closed = False
        """No more events are due."""
        self.stop: Stop = "done"
        self.usage = Usage()
        self.model: str | None = None
        self._texts: list[list[str]] = [[]]
        """The pieces of each message. Only Responses can have several."""
        self._thoughts: list[str] = []
        self._calls = CallAssembler()
        self._tags = _ThinkTags()
        self._deltas: list[Delta] = []

    def add(self, data: str, *, is_error: bool = False) -> list[Delta]:
        """Take one event's data and give what it adds for display. Raises only `EngineError`."""
        self._deltas = []
        if data.startswith("[DONE]"):
            self.closed = True
            return []
        try:
            event = typed(_decode(data), dict)
            if is_error or event.get("error") or "error" in (event.get("object"), event.get("type")):
                raise self._failure(event)
            self._add_event(event)
        except (ValueError, RecursionError):
            if is_error:
                raise self._failure(data) from None
            raise EngineError("transient", f"The server sent a malformed event: {data[:200]!a}") from None
        if self.finished:
            self._flush()
        return self._deltas

    def said(self, tools: Sequence[ToolSpec] = ()) -> Said:
        parts: list[Text | Reasoning | ToolCall] = []
        if thought := "".join(self._thoughts):
            parts.append(Reasoning(mended(thought)))
        parts += [Text(mended("".join(pieces))) for pieces in self._texts if pieces]
        calls = [] if self.stop == "refusal" else self._calls.finish(cut_off=self.stop == "length")
        parts += [with_decoded_arguments(call, tools) for call, _ in calls]
        return Said(tuple(parts), self._opaque([extra for _, extra in calls]) or None)

    @abstractmethod
    def _add_event(self, event: JsonObject) -> None:
        """Raises `ValueError` if it does not have the shape of one."""

    @abstractmethod
    def _opaque(self, extras: list[JsonObject]) -> JsonObject:
        """What must go back to this model with the reply. `extras` came with the calls."""

    def _failure(self, body: Any) -> EngineError:
        """Once something has been shown, only the runtime may send the request again."""
        error = failure(None, body)
        if any(self._texts) or self._thoughts:
            return EngineError(
                error.kind, str(error), retry_at=error.retry_at, context_window=error.context_window
            )
        return error

    def _say(self, content: str) -> None:
        self._show(*self._tags.split(content))

    def _flush(self) -> None:
        self._show(*self._tags.rest())

    def _show(self, thought: str, text: str = "") -> None:
        if thought:
            self._thoughts.append(thought)
            self._deltas.append(ReasoningDelta(mended(thought)))
        if text:
            self._texts[-1].append(text)
            self._deltas.append(TextDelta(mended(text)))


class _ThinkTags:
    """Takes `<think>…</think>` off the start of a text that comes in pieces. Later tags are text."""

    def __init__(self) -> None:
        self._state: Literal["start", "inside", "after", "text"] = "start"
        self._held = ""

    def split(self, piece: str) -> tuple[str, str]:
        """The reasoning and the text that are now certain."""
        if self._state == "text":
            return "", piece
        text, self._held, thought = self._held + piece, "", ""
        if self._state == "start":
            bare = text.lstrip()
            if bare.startswith(_OPENING):
                self._state, text = "inside", bare.removeprefix(_OPENING)
            elif _OPENING.startswith(bare) and len(text) < 100:
                self._held = text
                return "", ""
        if self._state == "inside":
            thought, closing, text = text.partition(_CLOSING)
            if not closing:
                before, bracket, after = thought.rpartition("<")
                if bracket and _CLOSING.startswith(bracket + after):
                    thought, self._held = before, bracket + after
                return thought, ""
            self._state = "after"
        if self._state == "after":
            text = text.lstrip()
        if text:
            self._state = "text"
        return thought, text

    def rest(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held, "") if self._state == "inside" else ("", held)


def read_usage(usage: JsonObject) -> Usage:
    """Under the names of either format, and of the servers that have their own."""

    def first(*paths: str) -> int:
        return int(next(filter(None, (_number(usage, path) for path in paths)), 0))

    read = first("prompt_tokens", "input_tokens")
    # Gemini counts thinking only in the total.
    written = max(first("completion_tokens", "output_tokens"), first("total_tokens") - read)
    details = "input_tokens_details" if "input_tokens_details" in usage else "prompt_tokens_details"
    hits = first(
        f"{details}.cached_tokens", "cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens"
    )
    writes = first(f"{details}.cache_write_tokens", "cache_creation_input_tokens")
    cost = _number(usage, "cost")
    if cost is None:
        cost = _number(usage, "cost.total_cost")
    elif usage.get("is_byok"):  # OpenRouter's `cost` is then only its own fee
        cost += _number(usage, "cost_details.upstream_inference_cost") or 0
    hits = min(hits, read)
    return Usage(read, written, hits, cost, cache_write_tokens=min(writes, read - hits))


def _number(value: Any, path: str) -> float | None:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, int | float) and 0 <= value < 2**31 else None
