"""Puts one reply together from the chunks of its stream."""

import json
from typing import Any

from veil.core.engine import Stop
from veil.core.errors import EngineError
from veil.core.events import ReasoningDelta, Said, TextDelta
from veil.core.messages import JsonObject, Reasoning, Text, ToolCall
from veil.core.usage import Usage
from veil_engines.openai.calls import Calls
from veil_engines.openai.failures import failure
from veil_engines.openai.values import mended, typed

Delta = TextDelta | ReasoningDelta

_STOPS: dict[str, Stop] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "refusal",
    "refusal": "refusal",
    "safety": "refusal",
}
_FAILED = ("error", "abort", "network_error", "insufficient_system_resource")
_READABLE = {"reasoning.text": "text", "reasoning.summary": "summary"}
_decode = json.JSONDecoder(parse_constant=lambda name: None).decode


class Reply:
    """Feed it with `add`. Once it is `finished`, `said` gives what to store."""

    def __init__(self) -> None:
        self.finished = False
        """The server has given a finish reason."""
        self.closed = False
        """The server has sent `[DONE]`."""
        self.stop: Stop = "done"
        self.usage = Usage()
        self.model: str | None = None
        self._text: list[str] = []
        self._thoughts: list[str] = []
        self._verbatim: dict[str, list[str]] = {}
        self._details: list[JsonObject] = []
        self._extra: JsonObject = {}
        self._calls = Calls()

    def add(self, data: str, *, is_error: bool = False) -> list[Delta]:
        """Take one event's data and give what it adds for display. Raises only `EngineError`."""
        if data.startswith("[DONE]"):
            self.closed = True
            return []
        try:
            chunk = typed(_decode(data), dict)
            if is_error or chunk.get("error") or chunk.get("object") == "error":
                raise failure(None, chunk)
            return self._add_chunk(chunk)
        except (ValueError, RecursionError):
            if is_error:
                raise failure(None, data) from None
            raise EngineError("transient", f"The server sent a malformed event: {data[:200]!a}") from None

    def said(self) -> Said:
        """`opaque` holds the fields to send back: the "message" ones, and those of the "calls" in order."""
        parts: list[Text | Reasoning | ToolCall] = []
        if self._thoughts:
            parts.append(Reasoning(mended("".join(self._thoughts))))
        if self._text:
            parts.append(Text(mended("".join(self._text))))
        calls = [] if self.stop == "refusal" else self._calls.finish(cut_off=self.stop == "length")
        parts += [call for call, _ in calls]
        fields: JsonObject = {name: mended("".join(pieces)) for name, pieces in self._verbatim.items()}
        if self._details:
            fields["reasoning_details"] = _joined(self._details)
        if self._extra:
            fields["extra_content"] = self._extra
        opaque: JsonObject = {"message": fields} if fields else {}
        if any(extra for _, extra in calls):
            opaque["calls"] = [extra for _, extra in calls]
        return Said(tuple(parts), opaque or None)

    def _add_chunk(self, chunk: JsonObject) -> list[Delta]:
        if self.model is None:
            self.model = mended(typed(chunk.get("model"), str)) or None
        choices = typed(chunk.get("choices"), list)
        choice = typed(choices[0], dict) if choices else {}
        if usage := chunk.get("usage") or choice.get("usage"):
            self.usage = _usage(typed(usage, dict))  # a running total, where it comes more than once
        if choice.get("index"):  # an alternative, which `n` in extra_body asked for
            return []
        reason = typed(choice.get("finish_reason"), str).lower()
        if reason in _FAILED or choice.get("error"):
            raise failure(None, choice.get("error") or f"finish_reason is {reason}")
        delta = choice.get("delta") if "delta" in choice else choice.get("message")
        deltas = self._add_delta(typed(delta, dict)) if delta else []
        if reason:
            self.finished, self.stop = True, _STOPS.get(reason, self.stop)
        return deltas

    def _add_delta(self, delta: JsonObject) -> list[Delta]:
        text, thought = _content(delta.get("content"))
        if len(delta) > 1 or "content" not in delta:
            thought += self._add_reasoning(delta)
            for fragment in typed(delta.get("tool_calls"), list):
                self._calls.add(typed(fragment, dict))
            if refusal := typed(delta.get("refusal"), str):
                text, self.stop = text + refusal, "refusal"
        deltas: list[Delta] = []
        if thought:
            self._thoughts.append(thought)
            deltas.append(ReasoningDelta(mended(thought)))
        if text:
            self._text.append(text)
            deltas.append(TextDelta(mended(text)))
        return deltas

    def _add_reasoning(self, delta: JsonObject) -> str:
        """Keep each form that the reasoning came in, and give its text once."""
        thought = ""
        for name in ("reasoning_content", "reasoning"):
            if piece := typed(delta.get(name), str):
                self._verbatim.setdefault(name, []).append(piece)
                thought = piece
        details = [typed(detail, dict) for detail in typed(delta.get("reasoning_details"), list)]
        readable = "".join(typed(detail.get(key), str) for detail in details if (key := _text_key(detail)))
        self._details += details
        self._extra |= typed(delta.get("extra_content"), dict)
        return thought or readable


def _content(content: Any) -> tuple[str, str]:
    """The text and the reasoning in `content`, which Mistral sends as a list of parts."""
    if not isinstance(content, list):
        return typed(content, str), ""
    parts = [typed(part, dict) for part in content]
    thinking = [typed(inner, dict) for part in parts for inner in typed(part.get("thinking"), list)]
    text, thought = ("".join(typed(part.get("text"), str) for part in some) for some in (parts, thinking))
    return text, thought


def _text_key(detail: JsonObject) -> str | None:
    return _READABLE.get(str(detail.get("type")))


def _joined(fragments: list[JsonObject]) -> list[JsonObject]:
    """The blocks that `reasoning_details` were cut from. A signature is valid only for its whole text."""
    blocks: list[tuple[JsonObject, list[str]]] = []
    for fragment in fragments:
        key = _text_key(fragment)
        if key and blocks and _continues(blocks[-1][0], fragment):
            blocks[-1][0].update({name: value for name, value in fragment.items() if value})
        else:
            blocks.append((dict(fragment), []))
        if key and fragment.get(key):
            blocks[-1][1].append(fragment[key])
    return [
        block | {str(_text_key(block)): mended("".join(text))} if text else block for block, text in blocks
    ]


def _continues(block: JsonObject, fragment: JsonObject) -> bool:
    same = all(block.get(key) == fragment.get(key) for key in ("type", "index"))
    return same and not block.get("signature") and fragment.get("id") in (None, block.get("id"))


def _usage(usage: JsonObject) -> Usage:
    read, total = (_number(usage, key) or 0 for key in ("prompt_tokens", "total_tokens"))
    # Gemini counts thinking only in the total.
    written = max(_number(usage, "completion_tokens") or 0, total - read)
    cached = _number(usage, "prompt_tokens_details", "cached_tokens") or _number(
        usage, "prompt_cache_hit_tokens"
    )
    cost = _number(usage, "cost")
    if cost is None:
        cost = _number(usage, "cost", "total_cost")
    elif usage.get("is_byok"):  # OpenRouter's `cost` is then only its own fee
        cost += _number(usage, "cost_details", "upstream_inference_cost") or 0
    return Usage(int(read), int(written), int(min(cached or 0, read)), cost)


def _number(value: Any, *path: str) -> float | None:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, int | float) and 0 <= value < 2**31 else None
