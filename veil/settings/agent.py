"""An agent as the runtime sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from veil.core.tasks import AgentMode, PermissionMode
from veil.settings.inherited.setup import InheritedRule
from veil.settings.sections import Compaction, HookEvent, HookGroup, Limits, McpServer, Permissions, Sandbox


@dataclass(frozen=True, slots=True, kw_only=True)
class Agent:
    """One definition in one mode, with the settings' own sections merged in."""

    name: str = "default"
    mode: AgentMode = "task"
    description: str = ""
    prompt: str = ""
    file: Path | None = None
    """Where its prompt was read."""
    model: str | None = None
    """For the first provider of its chain."""
    models: Mapping[str, str] = field(default_factory=dict)
    """By provider name. These come before `model`."""
    effort: str | None = None
    verify: str | None = None
    """A shell command that must succeed before a task is done."""
    tools: tuple[str, ...] | None = None
    """Name patterns of the tools that it has. None is all."""
    permission_mode: PermissionMode | None = None
    """The agent's own choice. `permissions.mode` is that of the settings."""
    permissions: Permissions = field(default_factory=Permissions)
    inherited_rules: tuple[InheritedRule, ...] = ()
    """Those of the CLIs' files that apply in this mode. A malformed one stops nothing."""
    unenforced: tuple[str, ...] = ()
    """Those of its warnings that name a guard in its own file which does not hold."""
    sandbox: Sandbox = field(default_factory=Sandbox)
    hooks: Mapping[HookEvent, tuple[HookGroup, ...]] = field(default_factory=dict)
    mcp_servers: Mapping[str, McpServer] = field(default_factory=dict)
    python_tools: tuple[str, ...] = ()
    limits: Limits = field(default_factory=Limits)
    compaction: Compaction = field(default_factory=Compaction)
    schedule: str | None = None
    """A cron expression, in daemon mode."""
    timezone: str | None = None
    goal: str | None = None
    """The prompt of each scheduled task."""
