"""What engines report to the runtime, and what the runtime tells those who watch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Discriminator

from veil.core.messages import JsonObject, Message, Notice, Reasoning, Text, ToolCall, ToolResult
from veil.core.tasks import Task
from veil.core.usage import Quota, Usage


@dataclass(frozen=True, slots=True)
class TextDelta:
    text: str
    type: Literal["text_delta"] = "text_delta"


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    text: str
    type: Literal["reasoning_delta"] = "reasoning_delta"


@dataclass(frozen=True, slots=True)
class Said:
    """The model's words and calls, to be stored. Durable.

    With no call in it, this is the turn's answer. So hold text back until a call follows it or the
    turn ends well: the runtime keeps the deltas of a reply that broke off.
    """

    parts: tuple[Text | Reasoning | ToolCall, ...]
    opaque: JsonObject | None = None


@dataclass(frozen=True, slots=True)
class Used:
    """What one step consumed. Durable."""

    usage: Usage
    model: str | None = None
    """The model that answered, if the engine knows better than the settings."""
    metered: bool = True
    """False if a subscription covers it."""
    steps: int = 1
    """Zero for an adjustment, such as a cost that a CLI states only at the end."""
    context_window: int | None = None
    type: Literal["used"] = "used"


@dataclass(frozen=True, slots=True)
class Bound:
    """A checkpoint: the engine's own session now holds what is stored, no more and no less. Durable."""

    external_id: str
    state: JsonObject = field(default_factory=dict)
    """Comes back as `Binding.state`."""
    entries: tuple[JsonObject, ...] = ()
    """Added to what `Turn.journal` returns. A new `external_id` starts an empty journal."""


@dataclass(frozen=True, slots=True)
class QuotaReported:
    """What the provider has just said of its subscription plan."""

    quota: tuple[Quota, ...]
    provider: str = ""
    type: Literal["quota_reported"] = "quota_reported"
    paid_until: float | None = None
    """The plan is used up, and until then this model's requests are paid with extra usage or credits."""


@dataclass(frozen=True, slots=True)
class Compacted:
    """The engine has summarised all that is stored so far."""

    summary: str


EngineEvent = TextDelta | ReasoningDelta | Said | Used | Bound | QuotaReported | Compacted | Notice


@dataclass(frozen=True, slots=True)
class TurnStarted:
    task: Task
    type: Literal["turn_started"] = "turn_started"


@dataclass(frozen=True, slots=True)
class AttemptStarted:
    provider: str
    model: str | None
    context_window: int | None
    type: Literal["attempt_started"] = "attempt_started"


@dataclass(frozen=True, slots=True)
class Recorded:
    """A message has been committed. An assistant message supersedes the deltas before it."""

    message: Message
    type: Literal["message"] = "message"


@dataclass(frozen=True, slots=True)
class ToolStarted:
    """The gate has let the call through."""

    call: ToolCall
    type: Literal["tool_started"] = "tool_started"


@dataclass(frozen=True, slots=True)
class ToolFinished:
    """Follows the `Recorded` of every result, also of a call that never started."""

    call: ToolCall
    result: ToolResult
    type: Literal["tool_finished"] = "tool_finished"


@dataclass(frozen=True, slots=True)
class ToolOutput:
    """More of what a running call prints. It is not stored."""

    call_id: str
    text: str
    type: Literal["tool_output"] = "tool_output"


@dataclass(frozen=True, slots=True)
class SubagentCall:
    """A call by an agent that the call `call_id` waits for, however far down."""

    call_id: str
    agent: str
    call: ToolCall
    result: ToolResult | None = None
    """None when it starts."""
    type: Literal["subagent_call"] = "subagent_call"


@dataclass(frozen=True, slots=True)
class Sleeping:
    """The turn does nothing until `until`, in seconds since the epoch."""

    until: float
    reason: str
    type: Literal["sleeping"] = "sleeping"


@dataclass(frozen=True, slots=True)
class TurnEnded:
    task: Task
    type: Literal["turn_ended"] = "turn_ended"


Event = Annotated[
    TurnStarted
    | AttemptStarted
    | TextDelta
    | ReasoningDelta
    | Recorded
    | ToolStarted
    | ToolOutput
    | SubagentCall
    | ToolFinished
    | Used
    | Notice
    | QuotaReported
    | Sleeping
    | TurnEnded,
    Discriminator("type"),
]
"""A bare `Notice` is passing news. One that is stored, such as a switch, arrives as `Recorded`."""

Listener = Callable[[Event], None]
"""Called in order, on the event loop, after whatever it reports is committed. It must not block.

An exception that it raises is logged, and does not reach the turn.
"""
