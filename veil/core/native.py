"""The contract between Veil and a CLI that runs as itself: its own terminal UI, and its own session logs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from veil.core.engine import ForeignSession
from veil.core.errors import EngineError, VeilError
from veil.core.messages import JsonObject, Message, ToolCall
from veil.core.tasks import PermissionMode

if TYPE_CHECKING:
    from veil.core.events import Used


@dataclass(frozen=True, slots=True, kw_only=True)
class Growth:
    """What a CLI's session has gained."""

    position: JsonObject
    """Give it back to get what follows."""
    messages: Sequence[Message] = ()
    used: "Sequence[Used]" = ()
    """One for each step, with no price yet."""
    limit: EngineError | None = None
    """The usage limit that it ends with. A passing failure is none."""
    mode: PermissionMode | None = None
    """The nearest of Veil's modes that is no wider than the CLI's, if the log has said."""


class SessionLogs(Protocol):
    """The files in which a CLI keeps its sessions. Every method blocks, and none starts a program."""

    def recent(self, cwd: str | None, most: int | None) -> Sequence[ForeignSession]:
        """Those that a person had in this folder, or in any, the newest first."""

    def start_of(self, external_id: str) -> JsonObject:
        """The position before its first message. Raises `NotFound`."""

    def taken_over(self, state: JsonObject) -> JsonObject | None:
        """The position from which a person has worked in an engine's session, given its binding's state."""

    def read(self, position: JsonObject, after: int, *, final: bool) -> Growth:
        """Its messages are numbered to follow message `after`. Raises `NotFound` if the log is gone.

        Unless the read is `final`, it stops before a call that has no result yet.
        """


@dataclass(frozen=True, slots=True, kw_only=True)
class CommandLine:
    """The arguments that a user gave for a CLI."""

    given: tuple[str, ...] = ()
    lasting: tuple[str, ...] = ()
    """Those that hold for a later start too: all but the prompt, the session and the mode."""
    prompt: tuple[str, ...] = ()
    mode: PermissionMode | None = None
    """The one that they ask for, if the UI does not tell it by itself."""
    folder: str = "."
    denied: tuple[str, ...] = ()
    """What they forbid, as Veil's deny rules."""
    runs_agent: bool = True
    unwatchable: str | None = None
    """The argument with which Veil can neither follow nor guard the CLI."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Handover:
    """What a UI opens with, if not with what the user's arguments ask for."""

    messages: Sequence[Message]
    """What its session has not seen, in the form of `Turn.history`."""
    external_id: str | None
    """None asks for a new session."""
    position: JsonObject
    mode: PermissionMode
    held: bool
    """It must be kept to `mode`. Otherwise it is as wide as it was when it ended, or as it is set up."""
    go_on: bool
    """The model is to answer at once."""
    prompt: tuple[str, ...] = ()
    recap: str = ""
    """Where the conversation stands, for a UI that does not draw the history."""
    guidance: Mapping[Path, str]
    """The user's instructions and skills, by file. A new session gets those that the CLI does not read."""


@dataclass(frozen=True, slots=True)
class Objection:
    action: Literal["ask", "deny"]
    reason: str


class UiGuard(Protocol):
    """What Veil's policy adds to a UI's own. Calls come under Veil's names, with absolute paths."""

    @property
    def active(self) -> bool:
        """Whether there is a rule or a hook that the UI does not enforce by itself."""

    @property
    def denied(self) -> Sequence[tuple[str, str | None]]:
        """The tool and the pattern of each deny rule."""

    async def objection(self, calls: Sequence[ToolCall], *, planning: bool) -> Objection | None:
        """By the deny and ask rules and the hooks, and by plan mode if it is `planning`."""

    def verdict(self, calls: Sequence[ToolCall], mode: PermissionMode) -> Objection | None:
        """By the whole policy in that mode, but for its hooks. None if the calls may run unasked."""


class UiWatcher(Protocol):
    """All that a UI may ask of Veil while it runs."""

    fault: str | None
    """Why the session is not recorded to its end. The user is told once the UI has ended."""

    @property
    def guard(self) -> UiGuard: ...

    async def handed_over(self, external_id: str, position: JsonObject) -> None:
        """Its session holds all of the `Handover` now, and ends at `position`."""

    async def entered(self, external_id: str, start: JsonObject, cwd: str, *, new: bool) -> None:
        """The user is in this session now. No turn may begin in it before this has returned."""


class Unguarded(VeilError):
    """A UI cannot be held to the policy. The message says why."""


class TerminalUi(Protocol):
    """One provider's CLI on the user's terminal. It may be run again and again."""

    @property
    def mode(self) -> PermissionMode | None:
        """The one that it is in, or ended in, if it knows better than its log."""

    @property
    def parting(self) -> str:
        """What the user must know once they have left it. May be empty."""

    def bare(self, arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """The command and the environment that run it without Veil. Raises `EngineError` if it is missing."""

    async def run(self, watcher: UiWatcher, line: CommandLine, handover: Handover | None) -> int:
        """Until the user leaves it. Returns its exit status, and raises `Unguarded` or `EngineError`.

        `SessionBusy` says that the session in the `Handover` cannot be opened, though a new one might.
        A cancellation ends it and all that it has started, and leaves the terminal as it was before.
        """
