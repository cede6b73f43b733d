"""An agent as the runtime sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from veil.core.tasks import AgentMode, PermissionMode
from veil.settings.sections import Compaction, HookEvent, HookGroup, Limits, McpServer, Permissions, Sandbox


@dataclass(frozen=True, slots=True, kw_only=True)
class Agent:
    """One definition in one mode, with the settings' own sections merged in."""

    name: str = "default"
    mode: AgentMode = "task"
    description: str = ""
    prompt: str = ""
    model: str | None = None
    """For the first provider of its chain."""
    models: Mapping[str, str] = field(default_factory=dict)
    """By provider name. These come before `model`."""
    effort: str | None = None
    tools: tuple[str, ...] | None = None
    """Name patterns of the tools that it has. None is all."""
    permission_mode: PermissionMode | None = None
    """The agent's own choice. `permissions.mode` is that of the settings."""
    permissions: Permissions = field(default_factory=Permissions)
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
