"""The sections that settings.json and agent.json share."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from veil.core.tasks import PermissionMode
from veil.settings.providers import Section

HookEvent = Literal[
    "PreToolUse",
    "PostToolUse",
    "PostToolUseFailure",
    "UserPromptSubmit",
    "Stop",
    "PreCompact",
    "SessionStart",
    "SessionEnd",
    "SubagentStart",
    "SubagentStop",
]


class Permissions(Section):
    mode: PermissionMode | None = None
    allow: tuple[str, ...] = Field((), description="Rules such as bash(git *) for what runs unasked.")
    ask: tuple[str, ...] = Field((), description="Rules for what always needs approval.")
    deny: tuple[str, ...] = Field((), description="Rules for what never runs, in any mode.")


class Sandbox(Section):
    mode: Literal["off", "workspace", "read-only"] = "off"
    network: bool = False
    writable: tuple[str, ...] = Field((), description="More folders that commands may write to.")


class Hook(Section):
    type: Literal["command"] = "command"
    command: str
    timeout: PositiveFloat = Field(60, description="In seconds.")


class HookGroup(Section):
    matcher: str = Field("", description="A regular expression for the tool's name. Empty matches all.")
    hooks: tuple[Hook, ...]


class McpServer(Section):
    """Either `command` (stdio) or `url` (streamable HTTP)."""

    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = Field({}, repr=False)
    url: str | None = None
    headers: dict[str, str] = Field({}, repr=False)
    enabled: bool = True
    timeout: PositiveFloat = Field(300, description="For one call, in seconds.")


class Limits(Section):
    """For one task, over all its attempts."""

    max_steps: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    max_usd: PositiveFloat | None = None
    timeout: PositiveFloat | None = Field(None, description="In seconds.")
    max_depth: PositiveInt = Field(3, description="How deep agents may start other agents.")
    remind_every: PositiveInt = Field(50, description="Steps between reminders of a task's goal.")


class Compaction(Section):
    at_percent: int = Field(80, ge=10, le=100, description="Compact when the window is this full.")
    oldest_percent: int = Field(50, ge=10, le=100, description="The share of the history to summarise.")
    model: str | None = Field(None, description="A route to write summaries. The default is the one in use.")
    prompt: str | None = Field(None, description="Replaces the instructions for the summary.")


class Web(Section):
    allow_private: bool = Field(False, description="Let web_fetch reach loopback and private addresses.")
    searxng_url: str | None = Field(None, description="Search through this SearXNG instance.")
