"""Tokens and their cost."""

from dataclasses import dataclass

UNKNOWN_RESET_SECONDS = 3600
"""How long a report on a plan holds if it names no reset."""


@dataclass(frozen=True, slots=True)
class Usage:
    input_tokens: int = 0
    """All input, cached or not."""
    output_tokens: int = 0
    cached_tokens: int = 0
    """The share of `input_tokens` that was read from the provider's cache."""
    cost_usd: float | None = None
    """None is unknown, never free. A sum covers the steps whose price is known."""
    cache_write_tokens: int = 0
    """The share of `input_tokens` that was written to the provider's cache."""
    estimated: bool = False
    """Some of the cost is by the price of a similar model."""

    def __add__(self, other: "Usage") -> "Usage":
        costs = [cost for cost in (self.cost_usd, other.cost_usd) if cost is not None]
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            sum(costs) if costs else None,
            self.cache_write_tokens + other.cache_write_tokens,
            self.estimated or other.estimated,
        )


@dataclass(frozen=True, slots=True)
class Quota:
    """How much of a subscription plan is used, in one of its windows."""

    window: str
    """Such as `five_hour` or `seven_day`."""
    used_percent: float
    resets_at: float | None = None
    """In seconds since the epoch."""
    reported_at: float | None = None
    """When the provider said so. The runtime fills it in."""

    @property
    def nearly_used(self) -> bool:
        return self.used_percent >= 80


@dataclass(frozen=True, slots=True, kw_only=True)
class Spend:
    """A total. The fields that it is not grouped by are None."""

    day: str | None = None
    """An ISO date, in local time."""
    agent: str | None = None
    provider: str | None = None
    metered: bool | None = None
    """False if a subscription covered it. The cost is then what the API would have charged."""
    steps: int = 0
    usage: Usage = Usage()
