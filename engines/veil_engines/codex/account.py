"""Who pays for Codex's requests, and how much of a ChatGPT plan is left."""

import os
import time
from dataclasses import dataclass
from typing import Any, Self

from veil.core.errors import EngineError
from veil.core.events import EngineEvent, QuotaReported
from veil.core.messages import JsonObject, Notice
from veil.core.usage import UNKNOWN_RESET_SECONDS, Quota
from veil.core.wording import clock
from veil_engines.codex import lockdown

NEAR_LIMIT = 90
"""The percentage of a usage limit from which the user is told."""

_WINDOWS = {300: "five_hour", 1440: "one_day", 10_080: "seven_day", 43_200: "thirty_day"}
"""By their length in minutes."""

_CLOUD_VARIABLES = {"bedrock": ("AWS_",), "gcp": ("GOOGLE_", "GCLOUD_", "CLOUDSDK_")}


@dataclass(frozen=True, slots=True)
class UsersProvider:
    """The `model_provider` in the user's config.toml."""

    name: str
    definition: JsonObject
    """Empty for one that is built into Codex, such as `ollama`."""

    @classmethod
    def find(cls, loaded: JsonObject) -> Self | None:
        """In the answer to `config/read`. None if it is OpenAI."""
        name = lockdown.users_value(loaded, "model_provider")
        if name is None or name == "openai":
            return None
        definition = (loaded["config"].get("model_providers") or {}).get(name) or {}
        return cls(name, definition if definition.get("name") else {})

    @property
    def uses_login(self) -> bool:
        own_key = any(self.definition.get(key) for key in ("env_key", "experimental_bearer_token", "auth"))
        return bool(self.definition.get("requires_openai_auth")) and not own_key

    @property
    def variables(self) -> list[str]:
        """What it needs of the environment."""
        prefixes = (
            "CODEX_OSS_",
            *(p for word, ps in _CLOUD_VARIABLES.items() if word in self.name for p in ps),
        )
        prefixes += _CLOUD_VARIABLES["bedrock"] if self.definition.get("aws") else ()
        named = [self.definition.get("env_key"), *(self.definition.get("env_http_headers") or {}).values()]
        return [name for name in os.environ if name in named or name.startswith(prefixes)]


class CodexAccount:
    def __init__(self, *, subscribed: bool = False, extra_usage: bool = False) -> None:
        self.subscribed = subscribed
        """Whether a ChatGPT plan pays, for as long as it lasts."""
        self._extra_usage = extra_usage
        self._windows: tuple[Quota, ...] = ()
        self._has_credits = False
        self._warned = False

    @property
    def metered(self) -> bool:
        return not self.subscribed or self._on_credits

    @property
    def resets_at(self) -> float | None:
        """When the plan can be used again, if it is used up."""
        return max((window.resets_at for window in self._spent if window.resets_at), default=None)

    def check(self) -> None:
        """Raises `quota` if credits would pay, and must not. Codex knows that before the runtime does."""
        if self._on_credits and not self._extra_usage:
            message = (
                "The ChatGPT plan is used up. To go on with paid credits, set the provider's extra_usage."
            )
            raise EngineError("quota", message, retry_at=self.resets_at)

    def report(self, limits: Any) -> list[EngineEvent]:
        """Take in Codex's `rateLimits`."""
        match limits:
            case {"credits": {"hasCredits": bool(some)} as credits}:
                self._has_credits = some or credits.get("unlimited") is True
        windows = tuple(filter(None, (_window(limits, place) for place in ("primary", "secondary"))))
        if not windows:
            return []
        self._windows = windows
        ends = self.resets_at or time.time() + UNKNOWN_RESET_SECONDS
        report = QuotaReported(windows, paid_until=ends if self._on_credits else None)
        fullest = max(windows, key=lambda window: window.used_percent)
        warned, self._warned = self._warned, fullest.used_percent >= NEAR_LIMIT
        if warned or not self._warned:
            return [report]
        text = f"Codex has used {fullest.used_percent:g}% of its usage limit"
        if fullest.resets_at:
            text += f", which resets at {clock(fullest.resets_at)}"
        return [report, Notice("rate_limit", f"{text}.")]

    @property
    def _spent(self) -> list[Quota]:
        now = time.time()
        return [w for w in self._windows if w.used_percent >= 100 and (w.resets_at or now) >= now]

    @property
    def _on_credits(self) -> bool:
        return self.subscribed and self._has_credits and bool(self._spent)


def _window(limits: Any, place: str) -> Quota | None:
    match limits.get(place):
        case {"usedPercent": int(used) | float(used)} as window if 0 <= used < 10**6:
            minutes, at = window.get("windowDurationMins"), window.get("resetsAt")
            name = _WINDOWS.get(minutes, f"{minutes}_minute") if isinstance(minutes, int) else place
            if (limit := limits.get("limitId")) not in (
                None,
                "codex",
            ):  # a model with an allowance of its own
                name = f"{name}_{limit}"
            return Quota(name, used, at if isinstance(at, int) and 0 < at < 2**32 else None)
    return None
