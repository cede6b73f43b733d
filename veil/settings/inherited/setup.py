"""What Veil took from the CLIs' files, and what it left out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import Field

from veil.core.messages import JsonObject
from veil.core.tasks import PermissionMode
from veil.settings.places import Cli, Places
from veil.settings.sections import Hook, HookEvent, HookGroup

Action = Literal["allow", "ask", "deny"]
Fate = Literal[
    "taken",
    "left out",
    "replaced",  # by another of its name
    "withheld",  # until the project is trusted
    "unenforced",  # a guard that was left out, which is a warning on every run
]


@dataclass(frozen=True, slots=True)
class Note:
    """What became of a file, or of a part of one."""

    path: Path
    fate: Fate
    text: str

    def __str__(self) -> str:
        return f"{self.path}: {self.text}"


def leaving_out(note: Callable[[Note], None], fate: Fate = "left out") -> Callable[[Path, str], None]:
    return lambda path, why: note(Note(path, fate, why))


@dataclass(frozen=True, slots=True)
class InheritedRule:
    action: Action
    text: str
    source: Path


class InheritedHook(Hook):
    """It gets the input of its own CLI, and its exit status means what it does there."""

    cli: Cli
    env: Mapping[str, str] = Field(default={}, repr=False)
    only_if: str | None = None
    """A permission rule that the call must match."""
    blocks_on_failure: bool = False
    may_allow: bool = False
    """Whether its `allow` can stand in for the user's."""


@dataclass(frozen=True, slots=True)
class ClaudePlugin:
    name: str
    root: Path
    variables: Mapping[str, str]
    """Such as CLAUDE_PLUGIN_ROOT, which its files may name."""
    skills: tuple[Path, ...]
    commands: tuple[Path, ...]
    agents: tuple[Path, ...]


@dataclass(frozen=True, slots=True)
class Role:
    """An agent that Codex's config.toml declares."""

    name: str
    description: str
    path: Path
    trusted: bool


@dataclass(slots=True, kw_only=True)
class Setup:
    """The readers fill it in, the user's files first. After that, it does not change."""

    clis: tuple[Cli, ...] = ()
    trusted: bool = False
    """Whether the user's trust in the project extends to these files."""
    rules: list[InheritedRule] = field(default_factory=list)
    mode: PermissionMode | None = None
    hooks: list[tuple[HookEvent, HookGroup]] = field(default_factory=list)
    servers: dict[str, JsonObject] = field(default_factory=dict, repr=False)
    """Valid entries for `mcp_servers`."""
    plugins: list[ClaudePlugin] = field(default_factory=list)
    roles: list[Role] = field(default_factory=list)
    instructions: dict[Path, str] = field(default_factory=dict)
    """Those that a settings file holds."""
    instruction_names: list[str] = field(default_factory=list)
    """What stands in for AGENTS.md in a folder that has none."""
    excluded: list[str] = field(default_factory=list)
    """Globs of the instruction files and skills that the user has switched off."""
    files: list[Path] = field(default_factory=list)
    """Those that were read and can grant or run something."""
    notes: list[Note] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Sources(Places):
    """The places, and what the CLIs' settings add to them."""

    setup: Setup = field(default_factory=Setup)
