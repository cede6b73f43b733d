"""What is known of a stored session."""

import hashlib
import secrets
from dataclasses import dataclass, field
from typing import Literal

from veil.core.changes import Changes
from veil.core.messages import Message
from veil.core.tasks import AgentMode, Choices
from veil.core.usage import Spend


def new_id() -> str:
    """For sessions and tasks. Any unique start of one, from four characters, names it too."""
    return secrets.token_hex(8)


def derived_id(*parts: object) -> str:
    """An id that is the same whenever, and wherever, it is made from the same parts."""
    return hashlib.sha256(ascii([str(part) for part in parts]).encode()).hexdigest()[:16]


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionInfo:
    session_id: str
    title: str = ""
    agent: str = "default"
    mode: AgentMode = "task"
    cwd: str
    provider: str | None = None
    """The one that answered last."""
    model: str | None = None
    parent_id: str | None = None
    """The session whose agent started this one."""
    origin: str | None = None
    """What it was forked or imported from."""
    task_id: str | None = None
    """Its latest turn."""
    last_seq: int = 0
    rewinds: int = 0
    """Whoever holds a copy of its messages must read them again when this has changed."""
    created_at: float = 0
    updated_at: float = 0
    choices: Choices = field(default_factory=Choices)


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionRecord(SessionInfo):
    """As JSON, this is what `veil sessions show --json` prints."""

    external_session_id: str | None
    """That of the provider that answered last, if it keeps a session of its own."""
    spend: Spend
    messages: tuple[Message, ...]


Rewind = Literal["conversation", "files", "both"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Rewound(SessionInfo):
    changes: Changes
    """What the rewind wrote to files."""


@dataclass(frozen=True, slots=True)
class Branch:
    """A session, and those that its agent started."""

    session: SessionInfo
    spend: Spend
    """Of this session alone."""
    children: tuple["Branch", ...]


@dataclass(frozen=True, slots=True)
class Match:
    """A session's newest message with the words that were searched for."""

    session_id: str
    title: str
    seq: int
    excerpt: str
    updated_at: float
