"""Turns the frames that Claude Code prints during one run into events. It does no I/O."""

import json
import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from veil.core.diffs import unified
from veil.core.engine import Stop
from veil.core.errors import EngineError
from veil.core.events import QuotaReported, ReasoningDelta, Said, TextDelta
from veil.core.messages import JsonObject, Notice, Text, ToolCall, ToolResult
from veil.core.usage import UNKNOWN_RESET_SECONDS, Quota, Usage
from veil_engines.claude import blocks
from veil_engines.claude.failures import announced, failure, limit_name, moment
from veil_engines.claude.toolset import Toolset

_CUT_SHORT: dict[str, Stop] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}
_LOGIN_RETRIES = 2
_AFTER_SUMMARY = re.compile(r"(?m)^(The messages after this summary|Continue the conversation from).*")
_DROPPED = re.compile(r"too large to include,? and (is NOT covered by )?this summary")
"""The only sign that the CLI has left something out of its request for a summary (2.1.358)."""


@dataclass(frozen=True, slots=True)
class ModelStep:
    """One whole reply of the model."""

    said: Said
    usage: Usage
    model: str | None
    stop: Stop | None
    """Set if the run ends here, though the CLI would ask the model again."""

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.said.parts if isinstance(part, ToolCall)]


@dataclass(frozen=True, slots=True)
class TurnResult:
    """The CLI has finished the turn well."""

    cost_usd: float | None
    context_window: int | None


@dataclass(frozen=True, slots=True)
class SelfCompaction:
    """The CLI has replaced the older messages with a summary."""

    boundary: str
    """The id of the entry that marks it."""
    tokens: int
    preserved: frozenset[str]
    """The ids of the entries that follow the summary as they were."""
    model: str | None = None
    summary: str = ""

    @property
    def is_partial(self) -> bool:
        return _DROPPED.search(self.summary) is not None


Read = (
    TextDelta | ReasoningDelta | Notice | QuotaReported | ModelStep | ToolResult | SelfCompaction | TurnResult
)


@dataclass(slots=True)
class _StreamedReply:
    model: str | None = None
    content: list[Any] = field(default_factory=list)
    tokens: dict[str, int] = field(default_factory=dict)
    reason: str | None = None
    early: list[ToolResult] = field(default_factory=list)
    """The CLI refuses a bad call while the reply is still streaming."""
    inputs: dict[str, list[str]] = field(default_factory=dict)
    """The streamed JSON of each call, by its id."""

    def as_written(self, block: object, tools: Toolset) -> object:
        """The CLI tidies the input of any tool named Edit, Write or Bash, such as of trailing spaces."""
        match block:
            case {"type": "tool_use", "id": str(call_id), "name": str(name), **rest} if name in tools.served:
                with suppress(ValueError, RecursionError):
                    if isinstance(given := json.loads("".join(self.inputs.get(call_id, ()))), dict):
                        return rest | {"type": "tool_use", "id": call_id, "name": name, "input": given}
        return block

    def count(self, usage: object) -> None:
        if isinstance(usage, dict):
            self.tokens |= {key: value for key, value in usage.items() if type(value) is int and value > 0}

    def step(self, tools: Toolset) -> ModelStep:
        parts = tuple(blocks.said([self.as_written(block, tools) for block in self.content], tools))
        stop = _CUT_SHORT.get(self.reason or "")
        if stop == "refusal":
            parts = tuple(part for part in parts if not isinstance(part, ToolCall))
        elif any(isinstance(part, ToolCall) for part in parts):
            stop = None
        elif not any(isinstance(part, Text) and part.text.strip() for part in parts):
            stop = stop or "done"
        thinking = [
            block
            for block in self.content
            if isinstance(block, dict) and block.get("type") in ("thinking", "redacted_thinking")
        ]
        cached = self.tokens.get("cache_read_input_tokens", 0)
        written = self.tokens.get("cache_creation_input_tokens", 0)
        read = self.tokens.get("input_tokens", 0) + cached + written
        return ModelStep(
            Said(parts, {"model": self.model, "thinking": thinking} if thinking else None),
            Usage(read, self.tokens.get("output_tokens", 0), cached, cache_write_tokens=written),
            self.model,
            stop,
        )


def _diff(detail: object) -> str | None:
    """The unified diff of a native Edit or Write."""
    lines: list[object] = []
    match detail:
        case {"filePath": str(path), "type": "create", "content": str(text)}:
            return unified(path, None, text)
        case {"filePath": str(path), "structuredPatch": list(hunks)}:
            for hunk in hunks:
                match hunk:
                    case {"oldStart": a, "oldLines": b, "newStart": c, "newLines": d, "lines": list(changed)}:
                        lines += [f"@@ -{a},{b} +{c},{d} @@", *changed]
    return "".join(f"{line}\n" for line in (f"--- {path}", f"+++ {path}", *lines)) if lines else None


def _cost(by_model: object) -> float | None:
    """The CLI prices a model that it does not know as if it were another, and says so in `costBasis`."""
    total = 0.0
    if not isinstance(by_model, dict) or not by_model:
        return None
    for entry in by_model.values():
        match entry:
            case {"costUSD": int(cost) | float(cost)} if entry.get("costBasis") != "unknown":
                if not 0 <= cost < 1e9:
                    return None
                total += cost
            case _:
                return None
    return total


def _limit_text(info: JsonObject) -> str:
    name, used = limit_name(info.get("rateLimitType")), info.get("utilization")
    if info.get("isUsingOverage") is True:
        return f"{name} is reached. The last step was paid extra usage."
    if info.get("status") == "rejected":
        return f"{name} is reached."
    return (
        f"{name} is {used:.0%} used."
        if isinstance(used, float) and math.isfinite(used)
        else f"{name} is near."
    )


def _quota(info: JsonObject) -> Iterator[Quota]:
    windows = dict(given) if isinstance(given := info.get("unifiedWindows"), dict) else {}
    if isinstance(named := info.get("rateLimitType"), str) and named != "overage":
        # A refusal may give no figures, and a limit on one model has no window of its own.
        full = {"utilization": 1} if info.get("status") == "rejected" else {}
        windows.setdefault(named, full | info)
    for name, window in windows.items():
        match window:
            case {"utilization": int(used) | float(used)} if 0 <= used < 1000:
                yield Quota(name, round(used * 100.0, 1), moment(window.get("resetsAt")))


def _paid_until(info: JsonObject) -> float | None:
    if info.get("isUsingOverage") is not True:
        return None
    return moment(info.get("resetsAt")) or time.time() + UNKNOWN_RESET_SECONDS


def _compaction(frame: JsonObject) -> SelfCompaction:
    tokens, preserved = 0, frozenset[str]()
    match frame:
        case {"compact_metadata": {"pre_tokens": int(size)}} if size > 0:
            tokens = size
    match frame:
        case {"compact_metadata": {"preserved_messages": {"uuids": list(ids)}}}:
            preserved = frozenset(map(str, ids))
    return SelfCompaction(str(frame.get("uuid")), tokens, preserved)


def _summary(content: object) -> str:
    """Without the words around it, which are for Claude alone. If those are not found, with them."""
    text = "\n".join(part.text for part in blocks.shown(content) if isinstance(part, Text))
    summary = text.partition("\nSummary:\n")[2] or text
    return _AFTER_SUMMARY.sub("", summary).strip()


class FrameReader:
    """Frames of an unknown kind or shape are passed over. A failure is raised as an `EngineError`."""

    def __init__(self, binary: str, tools: Toolset, *, resumed: bool) -> None:
        self._binary, self._tools = binary, tools
        self._loading = resumed
        self._reply: _StreamedReply | None = None
        self._broken = False
        self._model: str | None = None
        self._flag: str | None = None
        self._limit: JsonObject | None = None
        self._compaction: SelfCompaction | None = None
        self._login_retries = 0

    def read(self, frame: JsonObject) -> Iterator[Read]:
        match frame:
            case {"type": "stream_event", "event": dict(event)}:
                yield from self._streamed(event)
            case {"type": "assistant", "error": str(flag)}:
                self._flag = flag
            case {"type": "assistant", "message": {"content": list(content)}} if self._reply:
                self._reply.content += content
            case {"type": "assistant", "message": {"model": str(model)}} if model != "<synthetic>":
                # After a 404 the CLI asks again without streaming, even with its retries off (2.1.358).
                self._require_whole()
                raise EngineError("unavailable", f"The server streams no reply of {model} (HTTP 404).")
            case {"type": "user", "message": {"content": content}} if self._compaction:
                compaction, self._compaction = self._compaction, None
                yield replace(compaction, model=self._model, summary=_summary(content))
            case {"type": "user", "message": {"content": content}}:
                yield from self._answered(content, frame.get("tool_use_result"))
            case {"type": "system"}:
                yield from self._status(frame)
            case {"type": "rate_limit_event", "rate_limit_info": {"status": status} as info}:
                self._limit = info if status == "rejected" else None
                yield QuotaReported(tuple(_quota(info)), paid_until=_paid_until(info))
                if status != "allowed":
                    yield Notice("rate_limit", _limit_text(info))
            case {"type": "result"}:
                yield self._ended(frame)

    def _streamed(self, event: JsonObject) -> Iterator[Read]:
        reply = self._reply
        match event:
            case {"type": "message_start", "message": dict(message)}:
                self._require_whole()
                self._model = model if isinstance(model := message.get("model"), str) else None
                self._reply, self._flag = _StreamedReply(self._model), None
                self._compaction, self._login_retries = None, 0
                self._reply.count(message.get("usage"))
            case {"delta": {"type": "text_delta", "text": str(text)}} if text:
                yield TextDelta(text)
            case {"delta": {"type": "thinking_delta", "thinking": str(text)}} if text:
                yield ReasoningDelta(text)
            case {"content_block": {"type": "tool_use", "id": str(call_id)}} if reply:
                reply.inputs[call_id] = []
            case {"delta": {"type": "input_json_delta", "partial_json": str(text)}} if reply and reply.inputs:
                next(reversed(reply.inputs.values())).append(text)
            case {"type": "message_delta", "delta": {"stop_reason": str(reason)}} if reply:
                reply.reason = reason
                reply.count(event.get("usage"))
            case {"type": "message_stop"} if reply:
                self._reply, step = None, reply.step(self._tools)
                # The CLI closes a cut stream itself (2.1.358). It then either fails the turn with the
                # cause, or goes on as if nothing had happened, which `_require_whole` prevents.
                self._broken = reply.reason is None
                if step.calls:
                    self._require_whole()
                if len({call.id for call in step.calls}) < len(step.calls):
                    raise EngineError("transient", "The model gave two calls the same id.")
                if not self._broken:
                    yield step
                    yield from reply.early

    def _require_whole(self) -> None:
        if self._broken or self._reply:
            raise EngineError("transient", "The model's reply broke off.")

    def _answered(self, content: object, detail: object) -> Iterator[ToolResult]:
        results = [replace(result, diff=_diff(detail)) for result in blocks.results(content)]
        if self._reply:
            self._reply.early += results
        else:
            self._require_whole()
            yield from results

    def _status(self, frame: JsonObject) -> Iterator[Notice]:
        match frame:
            case {"subtype": "init"}:
                self._loading = False
                self._model = model if isinstance(model := frame.get("model"), str) else self._model
            case {"subtype": "status", "status": "compacting"}:
                yield Notice("status", "Claude Code is compacting the conversation.")
            case {"subtype": "compact_boundary"}:
                self._compaction = _compaction(frame)
            case {"subtype": "api_retry", "error": "authentication_failed"} if (
                self._login_retries < _LOGIN_RETRIES
            ):
                # A token can be replaced before it expires, and only the CLI can take up the new one.
                self._login_retries += 1
            case {"subtype": "api_retry"}:
                raise announced(frame)
            case {"subtype": "informational", "content": str(text)} | {
                "subtype": "notification",
                "text": str(text),
            }:
                yield Notice("status", text)

    def _ended(self, result: JsonObject) -> TurnResult:
        if result.get("is_error") is not False or result.get("subtype") != "success":
            error = failure(result, self._flag, self._limit, self._binary)
            raise EngineError("session_lost", str(error)) if self._loading else error
        self._require_whole()
        window = None
        match result.get("modelUsage"):
            case dict(by_model):
                # The key is the model as it was asked for, which may be an alias of the one that answered.
                match by_model.get(self._model) or next(iter(by_model.values()), None):
                    case {"contextWindow": int(size)} if size > 0:
                        window = size
        # `total_cost_usd` runs on over turns and resumes.
        return TurnResult(_cost(result.get("model_usage_since_last_result")), window)
