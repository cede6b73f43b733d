"""Everything that `import veil` offers. A name that is added here must be kept for good."""

from veil.api.answering import NoAnswer
from veil.api.runtime import Runtime, open_runtime
from veil.api.session import Session, Stream
from veil.core.asking import Approval, Decision, Question
from veil.core.changes import Changes, Conflict
from veil.core.errors import (
    NotFound,
    SessionBusy,
    SettingsError,
    StoreError,
    ToolError,
    UsageError,
    VeilError,
)
from veil.core.events import (
    AttemptStarted,
    Event,
    QuotaReported,
    ReasoningDelta,
    Recorded,
    Sleeping,
    SubagentCall,
    TextDelta,
    ToolFinished,
    ToolOutput,
    ToolStarted,
    TurnEnded,
    TurnStarted,
    Used,
)
from veil.core.messages import Image, Message, Notice, Reasoning, Summary, Text, ToolCall, ToolResult
from veil.core.sessions import SessionInfo
from veil.core.strict import StrictSchemaError, check_strict, to_strict
from veil.core.tasks import Task
from veil.core.usage import Usage

__all__ = [
    "Approval",
    "AttemptStarted",
    "Changes",
    "Conflict",
    "Decision",
    "Event",
    "Image",
    "Message",
    "NoAnswer",
    "NotFound",
    "Notice",
    "Question",
    "QuotaReported",
    "Reasoning",
    "ReasoningDelta",
    "Recorded",
    "Runtime",
    "Session",
    "SessionBusy",
    "SessionInfo",
    "SettingsError",
    "Sleeping",
    "StoreError",
    "Stream",
    "StrictSchemaError",
    "SubagentCall",
    "Summary",
    "Task",
    "Text",
    "TextDelta",
    "ToolCall",
    "ToolError",
    "ToolFinished",
    "ToolOutput",
    "ToolResult",
    "ToolStarted",
    "TurnEnded",
    "TurnStarted",
    "Usage",
    "UsageError",
    "Used",
    "VeilError",
    "check_strict",
    "open_runtime",
    "to_strict",
]
