"""What the status line says, and how it shrinks."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from veil.cli import describe
from veil.core.events import AttemptStarted, Event, QuotaReported, Recorded, Used
from veil.core.history import Audience, History
from veil.core.messages import Message
from veil.core.tasks import PermissionMode
from veil.core.tokens import tokens
from veil.core.usage import Quota, Usage
from veil.core.wording import clock, one_line


@dataclass
class Status:
    agent: str = ""
    provider: str = ""
    model: str | None = None
    effort: str | None = None
    mode: PermissionMode = "default"
    context: int = 0
    """Tokens."""
    counted: bool = False
    """The provider gave that number. Otherwise it is an estimate."""
    window: int | None = None
    usage: Usage = field(default_factory=Usage)
    plans: dict[str, Sequence[Quota]] = field(default_factory=dict)
    """By provider."""
    processes: int = 0
    """That run in the background."""

    def follow(self, event: Event) -> None:
        match event:
            case AttemptStarted():
                self.provider, self.model, self.window = event.provider, event.model, event.context_window
            case Used():
                self.usage += event.usage
                self.model, self.window = event.model or self.model, event.context_window or self.window
                if event.steps and event.usage.input_tokens:
                    self.context, self.counted = event.usage.input_tokens + event.usage.output_tokens, True
            case QuotaReported():
                self.plans[event.provider] = event.quota
            case Recorded() if not self.counted:
                self.context += tokens([event.message])

    def estimate(self, messages: Sequence[Message]) -> None:
        last = next((message for message in reversed(messages) if message.role == "assistant"), None)
        audience = Audience(last.provider or "", last.model) if last else Audience("")
        self.context, self.counted = History(audience).estimate(messages), False

    def context_used(self, brief: bool = False) -> str:
        about = "~" if self.context and not self.counted else ""
        if brief and self.window:
            return f"context {about}{self.context / self.window:.0%}"
        share = f" ({self.context / self.window:.0%})" if self.window else ""
        amount = f"{self.context / 1000:.1f}k" if self.context >= 1000 else str(self.context)
        return f"context {about}{amount}{share}"

    def _plan_used(self) -> tuple[int, str, str]:
        """The fullest window. One that is nearly used is among the last fields to go."""
        now = time.time()
        windows = [w for w in self.plans.get(self.provider, ()) if (w.resets_at or now) >= now]
        if (fullest := max(windows, key=lambda window: window.used_percent, default=None)) is None:
            return 0, "", ""
        text = f"plan {fullest.used_percent:.0f}%"
        text += f" until {clock(fullest.resets_at)}" if fullest.resets_at else ""
        if minutes := int((now - (fullest.reported_at or now)) / 60):
            text += f", {minutes} min ago" if minutes < 120 else f", {minutes // 60} h ago"
        return (1, text, "yellow") if fullest.nearly_used else (4, text, "dim")

    def fields(self, width: int) -> list[tuple[str, str]]:
        """Texts and their styles, for three cells between each two. The least needed are dropped first."""
        cost = self.usage.cost_usd
        risk = {"default": "dim", "bypassPermissions": "red"}.get(self.mode, "yellow")
        ranked = [
            (5, one_line(self.agent, 24), "dim"),
            (0, one_line(self.provider, 24), "cyan"),
            (4, one_line(self.model or "", 40), "dim"),
            (6, one_line(self.effort or "", 12), "dim"),
            (1, f"{self.mode} mode" if self.mode in ("default", "plan") else self.mode, risk),
            self._plan_used(),
            (3, f"{self.processes} running" if self.processes else "", "green"),
            (2, self.context_used(), "dim"),
            (
                3,
                "cost unknown"
                if cost is None and self.usage.input_tokens
                else describe.dollars(cost or 0, self.usage.estimated),
                "dim",
            ),
        ]
        ranked = [entry for entry in ranked if entry[1]]

        def too_wide() -> bool:
            return sum(len(text) + 3 for _, text, _ in ranked) - 3 > width

        if too_wide():
            ranked[-2] = 2, self.context_used(brief=True), "dim"
        while len(ranked) > 1 and too_wide():
            ranked.remove(max(ranked))
        return [(text, style) for _, text, style in ranked]
