"""The conversation as Veil stores it, in no vendor's format."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Discriminator

JsonObject = dict[str, Any]

MAX_IMAGES = 20
"""In one prompt."""


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    type: Literal["text"] = "text"


@dataclass(frozen=True, slots=True)
class Image:
    media_type: str
    data: str = field(repr=False)
    """Base64."""
    type: Literal["image"] = "image"


@dataclass(frozen=True, slots=True)
class Reasoning:
    """The readable side of a model's thinking. Signatures belong in `Message.opaque`."""

    text: str
    type: Literal["reasoning"] = "reasoning"


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call under Veil's name for the tool, whatever name the engine offered it under."""

    id: str
    name: str
    arguments: JsonObject
    malformed: str | None = None
    """What the model wrote, if that was no JSON object. `arguments` is then empty and nothing runs."""
    type: Literal["tool_call"] = "tool_call"


@dataclass(frozen=True, slots=True)
class ToolResult:
    call_id: str
    text: str
    is_error: bool = False
    images: tuple[Image, ...] = ()
    diff: str | None = None
    """A unified diff of what the call changed, for people. Models never see it."""
    type: Literal["tool_result"] = "tool_result"


@dataclass(frozen=True, slots=True)
class Summary:
    """Stands in for the messages up to and including `through`.

    In a note that names no provider, it does so for every model. Else only for those that need the room.
    """

    text: str
    through: int
    type: Literal["summary"] = "summary"


NoticeKind = Literal["switch", "retry", "compaction", "rate_limit", "status", "warning"]


@dataclass(frozen=True, slots=True)
class Notice:
    """Something that people should know and models never see."""

    kind: NoticeKind
    text: str
    type: Literal["notice"] = "notice"


Part = Annotated[Text | Image | Reasoning | ToolCall | ToolResult | Summary | Notice, Discriminator("type")]
Role = Literal["user", "assistant", "tool", "note"]


@dataclass(frozen=True, slots=True)
class Message:
    """One entry of a session.

    A `user` message holds text and images, an `assistant` message reasoning, text and tool calls,
    a `tool` message exactly one result, and a `note` one summary or notice.
    """

    role: Role
    parts: tuple[Part, ...]
    provider: str | None = None
    model: str | None = None
    opaque: JsonObject | None = None
    """Vendor data, kept verbatim. Only the provider and model that wrote it get it back."""
    partial: bool = False
    """The reply broke off here, by an interrupt or a failure."""
    automatic: bool = False
    """A `user` message that Veil or a hook wrote, not the user."""
    seq: int = 0
    """The position in the session, from 1. Zero until the message is stored."""
    created_at: float = 0
    task_id: str | None = None
    """The turn that it belongs to. None for what was imported, or added between turns."""

    @property
    def text(self) -> str:
        return "\n\n".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def results(self) -> list[ToolResult]:
        return [part for part in self.parts if isinstance(part, ToolResult)]


def user_message(text: str, *images: Image, automatic: bool = False) -> Message:
    return Message("user", (Text(text), *images) if text else images, automatic=automatic)
