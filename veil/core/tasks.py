"""A turn's options and its outcome."""

from dataclasses import dataclass, field
from typing import Any, Literal

from veil.core.asking import Request
from veil.core.messages import Image, JsonObject, ToolCall
from veil.core.usage import Usage

PermissionMode = Literal["default", "acceptEdits", "bypassPermissions", "plan"]
AgentMode = Literal["chat", "task", "subagent", "daemon"]
Status = Literal["queued", "running", "waiting", "interrupted", "limit", "failed", "cancelled", "completed"]


@dataclass(frozen=True, slots=True, kw_only=True)
class TurnOptions:
    """What a caller chooses for one turn. None leaves the choice to the agent and the settings."""

    provider: str | None = None
    """A route, `provider` or `provider/model`, to run on alone."""
    prefer: str | None = None
    """A route to put first in the agent's chain."""
    model: str | None = None
    """The model of the chain's first provider."""
    effort: str | None = None
    permission_mode: PermissionMode | None = None
    output_schema: JsonObject | None = None
    max_steps: int | None = None
    max_tokens: int | None = None
    max_usd: float | None = None
    timeout: float | None = None
    """Seconds."""
    wait: bool | None = None
    """Sleep through a cooldown of every provider, or a spent daily budget."""


@dataclass(frozen=True, slots=True)
class Failure:
    kind: str
    message: str


@dataclass(frozen=True, slots=True)
class Attempt:
    """One provider's share of a turn."""

    provider: str
    model: str | None = None
    error: Failure | None = None


@dataclass(frozen=True, slots=True)
class Denial:
    call: ToolCall
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Task:
    """The state of one turn. As JSON, this is what `veil task --json` prints."""

    task_id: str
    session_id: str
    status: Status
    output: Any = None
    """The last answer. With an output schema, the validated value."""
    provider: str | None = None
    model: str | None = None
    usage: Usage = field(default_factory=Usage)
    attempts: tuple[Attempt, ...] = ()
    denied: tuple[Denial, ...] = ()
    error: Failure | None = None
    pending: Request | None = None
    """What a waiting task wants answered."""
    title: str = ""
    """The start of the prompt."""
    agent: str = "default"
    mode: AgentMode = "task"
    steps: int = 0
    parent_id: str | None = None
    """The task whose agent started this one."""
    worktree: str | None = None
    """The git worktree that Veil made for it."""
    branch: str | None = None
    created_at: float = 0
    updated_at: float = 0


@dataclass(frozen=True, slots=True)
class Place:
    """Where a task works, and what it takes to find its settings again in another process."""

    cwd: str
    settings_file: str | None = None
    trust: bool = False
    commit: str | None = None
    """If `cwd` is in a worktree that may not exist yet, the commit that it starts from."""


@dataclass(frozen=True, slots=True)
class Allowance:
    """A budget that several tasks may draw on: a task and those that it starts, or a batch."""

    id: str
    max_steps: int | None = None
    max_tokens: int | None = None
    max_usd: float | None = None


@dataclass(frozen=True, slots=True)
class Authority:
    """Whose policy binds a task besides its own agent's."""

    agent: str
    mode: AgentMode
    permission_mode: PermissionMode


@dataclass(frozen=True, slots=True, kw_only=True)
class Order:
    """What a task was asked to do: all that another process needs to run or resume it."""

    prompt: str
    images: tuple[Image, ...] = ()
    options: TurnOptions = field(default_factory=TurnOptions)
    place: Place
    ancestors: tuple[Authority, ...] = ()
    """The agents above this one, from the top down."""
    allowances: tuple[Allowance, ...] = ()
    """What it draws on besides its own limits."""
