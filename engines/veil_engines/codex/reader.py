"""Codex's notifications as Veil's events. It does no I/O, and passes over what it does not understand."""

import time
from collections.abc import Callable
from typing import Any

from veil.core.events import EngineEvent, ReasoningDelta, Said, TextDelta, Used
from veil.core.messages import Notice, Reasoning, Text, ToolCall
from veil.core.usage import Usage

Totals = tuple[int, int, int]
"""A thread's input, output and cached tokens so far."""

NEAR_LIMIT = 90
"""The percentage of a usage limit from which the user is told."""


class Reader:
    """Reads one run. Words are held until `calling` or `answer` says what they were."""

    def __init__(
        self, model: str, totals: Totals, price: Callable[[Usage, str], Usage], metered: bool
    ) -> None:
        self.totals = totals
        self.steps = 0
        """How many steps have stated their usage."""
        self.resets_at: float | None = None
        """When the exhausted usage limit resets."""
        self._model = model
        self._price = price
        self._metered = metered
        self._held: list[Text | Reasoning] = []
        self._remarks = 0
        """How many of the held parts came on the way to the answer."""
        self._streamed = False
        """Whether the message under way has come in deltas."""
        self._active = False
        """Whether the model has produced something in this step."""
        self._counted = False
        """Whether this step has had its `Used`."""
        self._compacting = False
        self._warned = False

    @property
    def settled(self) -> bool:
        """Whether all that the model said has been passed on in a `Said`."""
        return not (self._held or self._streamed)

    def read(self, method: str, params: Any) -> list[EngineEvent]:
        match method, params:
            case "item/agentMessage/delta", {"delta": str(text)} if text:
                return self._text(text)
            case "item/reasoning/summaryTextDelta" | "item/reasoning/textDelta", {"delta": str(text)}:
                return [ReasoningDelta(text)]
            case "item/reasoning/summaryPartAdded", {"summaryIndex": int(index)} if index:
                return [ReasoningDelta("\n\n")]
            case "item/started", {"item": {"type": "contextCompaction"}}:
                self._compacting = True
            case "item/completed", {"item": dict(item)}:
                return self._completed(item)
            case "thread/tokenUsage/updated", {"tokenUsage": {"total": dict(total)} as report}:
                return self._used(total, report.get("modelContextWindow"))
            case "account/rateLimits/updated", {"rateLimits": dict(limits)}:
                return self._limits([limits.get("primary"), limits.get("secondary")])
            case "error", {"willRetry": True, "error": {"message": str(text)}}:
                self._streamed = False
                return [Notice("retry", f"Codex is trying again: {text}")]
            case "model/rerouted", {"toModel": str(model)}:
                self._model = model
                return [Notice("status", f"Codex moved this turn to {model}.")]
        return []

    def calling(self, call: ToolCall) -> Said:
        """The call, after the words that led up to it."""
        parts, self._held, self._remarks = self._held, [], 0
        self._active = True
        return Said((*parts, call))

    def end_step(self) -> list[EngineEvent]:
        """Count a step for which the provider stated no usage."""
        uncounted = self._active and not self._counted
        self._active = self._counted = False
        return [Used(Usage(), self._model, self._metered)] if uncounted else []

    def go_on(self) -> None:
        """Another step follows, so what is held is not the answer."""
        self._remarks = len(self._held)

    def answer(self) -> list[EngineEvent]:
        parts, self._held = self._held, []
        groups = parts[: self._remarks], parts[self._remarks :]
        return [Said(tuple(group)) for group in groups if group]

    def _text(self, text: str) -> list[EngineEvent]:
        follows = not self._streamed and any(isinstance(part, Text) for part in self._held)
        self._streamed = True
        return [TextDelta(f"\n\n{text}" if follows else text)]

    def _completed(self, item: dict[Any, Any]) -> list[EngineEvent]:
        events: list[EngineEvent] = []
        match item:
            case {"type": "agentMessage", "text": str(text)} if text and not self._compacting:
                events = [] if self._streamed else self._text(text)
                self._held.append(Text(text))
                self._streamed, self._active = False, True
                if item.get("phase") == "commentary":
                    self.go_on()
            case {"type": "reasoning", "summary": list(summary), "content": list(content)}:
                if text := "\n\n".join(map(str, summary or content)):
                    self._held.append(Reasoning(text))
            case {"type": "contextCompaction"}:
                self._compacting = False
                events = [Notice("compaction", "Codex compacted its context.")]
        return events

    def _used(self, total: dict[Any, Any], window: Any) -> list[EngineEvent]:
        match total:
            case {"inputTokens": int(read), "outputTokens": int(written), "cachedInputTokens": int(cached)}:
                before, self.totals = self.totals, (read, written, cached)
            case _:
                return []
        # Totals are repeated after a failure, and zeroed after an overflow.
        read, written, cached = (max(now - then, 0) for now, then in zip(self.totals, before, strict=True))
        if not (read or written):
            return []
        steps = 0 if self._compacting else 1
        self.steps += steps
        self._counted |= bool(steps)
        usage = self._price(Usage(read, written, min(cached, read)), self._model)
        window = window if isinstance(window, int) else None
        return [Used(usage, self._model, self._metered, steps, window)]

    def _limits(self, windows: list[Any]) -> list[EngineEvent]:
        levels: list[tuple[float, int]] = []
        for window in windows:
            match window:
                case {"usedPercent": int(used) | float(used), "resetsAt": int(at)} if 0 < at < 2**32:
                    levels.append((used, at))
        if not levels:
            return []
        self.resets_at = max((at for used, at in levels if used >= 100), default=None)
        fullest, resets_at = max(levels)
        if self._warned or not fullest >= NEAR_LIMIT:
            return []
        self._warned = True
        when = time.strftime("%a %H:%M", time.localtime(resets_at))
        return [Notice("rate_limit", f"Codex has used {fullest}% of its usage limit, which resets {when}.")]
