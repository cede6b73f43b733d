"""Codex's notifications as Veil's events. It does no I/O, and passes over what it does not understand."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from veil.core.events import EngineEvent, ReasoningDelta, Said, TextDelta, Used
from veil.core.messages import Notice, Reasoning, Text, ToolCall
from veil.core.usage import Usage
from veil_engines.codex.account import CodexAccount

Totals = tuple[int, ...]
"""A thread's input, output, cached and cache-write tokens so far."""

NO_TOKENS: Totals = (0, 0, 0, 0)
_COUNTS = ("inputTokens", "outputTokens", "cachedInputTokens", "cacheWriteInputTokens")


class NotificationReader:
    """Reads one run. Words are held until `calling` or `answer` says what they were."""

    def __init__(
        self, model: str, totals: Totals, price: Callable[[Usage, str], Usage], account: CodexAccount
    ) -> None:
        self.totals = totals
        self.steps = 0
        """How many steps have stated their usage."""
        self.context: int | None = None
        """The tokens in the thread after the model's last reply, if this step has counted them."""
        self._model = model
        self._price = price
        self._account = account
        self._spent: list[Used] = []
        """Held until the rate limits, which follow the usage, have said who paid."""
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
                self._count(total, report.get("modelContextWindow"))
            case "account/rateLimits/updated", {"rateLimits": dict(limits)}:
                return [*self._account.report(limits), *self._paid()]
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
        """Count the step, also if the provider stated no usage."""
        uncounted = self._active and not self._counted
        self._active = self._counted = False
        if uncounted:
            self._spent.append(Used(Usage(), self._model))
        return self._paid()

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

    def _count(self, total: dict[Any, Any], window: Any) -> None:
        totals = tuple(total.get(name, 0) for name in _COUNTS)
        if not all(isinstance(count, int) for count in totals):
            return
        before, self.totals = self.totals, totals
        # Totals are repeated after a failure, and zeroed after an overflow.
        read, written, cached, kept = (max(now - then, 0) for now, then in zip(totals, before, strict=True))
        if not (read or written):
            return
        steps = 0 if self._compacting else 1
        if steps:
            self.steps += 1
            self._counted, self.context = True, read + written
        cached = min(cached, read)
        usage = Usage(read, written, cached, cache_write_tokens=min(kept, read - cached))
        window = window if isinstance(window, int) else None
        self._spent.append(Used(self._price(usage, self._model), self._model, True, steps, window))

    def _paid(self) -> list[EngineEvent]:
        spent, self._spent = self._spent, []
        return [replace(used, metered=self._account.metered) for used in spent]
