"""A turn's options and its outcome."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from veil.core.asking import Request
from veil.core.errors import UsageError
from veil.core.messages import Image, JsonObject, ToolCall
from veil.core.usage import Usage

PermissionMode = Literal["default", "acceptEdits", "bypassPermissions", "plan"]
AgentMode = Literal["chat", "task", "subagent", "daemon"]
Status = Literal["queued", "running", "waiting", "interrupted", "limit", "failed", "cancelled", "completed"]

ACTIVE: tuple[Status, ...] = "queued", "running"
MAX_PROMPT = 10_000_000
"""Characters."""
MAX_RACERS = 8
_BY_WIDTH: tuple[PermissionMode, ...] = "plan", "default", "acceptEdits", "bypassPermissions"


def narrowest(*modes: PermissionMode) -> PermissionMode:
    return min(modes, key=_BY_WIDTH.index)


def check_prompt(text: str, *images: Image) -> None:
    if not (text.strip() or images):
        raise UsageError("The prompt is empty. Say what the agent should do.")
    if len(text) > MAX_PROMPT:
        raise UsageError(
            f"The prompt is longer than {MAX_PROMPT:,} characters. Put it in a file for the agent to read."
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Choices:
    """What a person has chosen for a session. None leaves it to the agent and the settings."""

    provider: str | None = None
    """A route, `provider` or `provider/model`, to run on alone."""
    prefer: str | None = None
    """A route to put first in the agent's chain."""
    model: str | None = None
    """The model of the chain's first provider."""
    effort: str | None = None
    permission_mode: PermissionMode | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class TurnOptions(Choices):
    """What a caller chooses for one turn, on top of the session's choices."""

    output_schema: JsonObject | None = None
    max_steps: int | None = None
    max_tokens: int | None = None
    max_usd: float | None = None
    timeout: float | None = None
    """Seconds."""
    wait: bool | None = None
    """Sleep through a cooldown of every provider, or a spent daily budget."""
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    """Rules on top of the settings' own. They hold for the agents below this one too."""
    instructions: str | None = None
    """Added to the agent's prompt."""
    fail_on_denial: bool | None = None
    """A turn in which a call was denied ends as failed, with its answer."""
    verify: str | None = None
    """A shell command that must succeed before the task is done."""
    race: tuple[str, ...] | None = None
    """Routes that all get the task at once, each in a copy of the folder."""

    def __post_init__(self) -> None:
        if self.verify is not None and (not self.verify.strip() or "\0" in self.verify):
            raise UsageError("verify needs a shell command, such as `pytest -q`.")
        if self.race is not None and not 2 <= len(set(self.race)) == len(self.race) <= MAX_RACERS:
            raise UsageError(f"A race needs 2 to {MAX_RACERS} different providers, as in claude,codex.")
        if self.race and (self.provider or self.prefer or self.model):
            raise UsageError("A race names its own providers. Give a model there, as in api/gpt-5,claude.")

    def overridden(self, changes: Choices) -> "TurnOptions":
        """A new choice of provider drops the old one, and the model that went with it. Rules add up."""
        kept = self
        if changes.provider or changes.prefer or getattr(changes, "race", None):
            kept = replace(self, provider=None, prefer=None, model=None, race=None)
        given = {field.name: getattr(changes, field.name) for field in fields(changes)}
        for name in "allow", "deny":
            given[name] = tuple(dict.fromkeys((*getattr(self, name), *given.get(name, ()))))
        return replace(kept, **{name: value for name, value in given.items() if value is not None})

    def redacted(self, redact: Callable[[str], str]) -> "TurnOptions":
        """Fit to be stored."""
        instructions, verify = (text and redact(text) for text in (self.instructions, self.verify))
        return replace(self, instructions=instructions, verify=verify)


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
class Racer:
    """One provider's go at a race. It is a task of its own, in a session of its own."""

    name: str
    """As the race spells it: `provider`, or `provider/model`."""
    provider: str
    model: str | None = None
    task_id: str
    status: Status = "running"
    verified: bool | None = None
    usage: Usage = field(default_factory=Usage)
    steps: int = 0
    seconds: float = 0
    error: Failure | None = None
    files: int = 0
    """How many it changed."""
    added: int = 0
    """Lines."""
    removed: int = 0
    changed_tests: tuple[str, ...] = ()
    """Those of its files that look like tests or their set-up, or that the check runs."""
    chosen: bool = False
    """It won, or was picked."""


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
    """What it wants answered: while it waits, or while a person is being asked."""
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
    subagent_usage: Usage = field(default_factory=Usage)
    subagent_denied: tuple[Denial, ...] = ()
    """These two cover the tasks below it, as of its last wait for one of them."""
    verified: bool | None = None
    """Whether its check has passed. None if it has no check."""
    race: tuple[Racer, ...] = ()
    """`usage` and `steps` are the sums of these. The answer and the provider are the chosen one's."""

    def racer(self, name: str) -> Racer:
        """By its name, or by its provider if no other has that. Raises `UsageError`."""
        if not self.race:
            raise UsageError(f"Task {self.task_id} was no race.")
        found = [r for r in self.race if r.name == name] or [r for r in self.race if r.provider == name]
        if len(found) != 1:
            raise UsageError(f"Name one of the racers: {', '.join(racer.name for racer in self.race)}.")
        return found[0]

    sleeping_until: float | None = None
    """While it runs and waits for a provider or for tomorrow's budget."""
    resets_at: float | None = None
    """If it stopped because its providers were spent: when the first is due again."""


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
    session_id: str | None = None
    """If its mode is tightened there, that holds below it too."""
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    """The rules in its turn's options."""
    command: str | None = None
    """The `/name` that began its turn, whose rules and hooks hold below it too."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskRequest:
    """What a task was asked to do: all that another process needs to run or resume it."""

    prompt: str
    expand: bool = False
    """The prompt is a user's, so `/name` at its start may be a command."""
    images: tuple[Image, ...] = ()
    options: TurnOptions = field(default_factory=TurnOptions)
    place: Place
    ancestors: tuple[Authority, ...] = ()
    """The agents above this one, from the top down."""
    allowances: tuple[Allowance, ...] = ()
    """What it draws on besides its own limits."""
