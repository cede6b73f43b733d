"""The sections that settings.json and agent.json share."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, ValidationInfo, model_validator

from veil.core.tasks import PermissionMode
from veil.settings.providers import Section

HookEvent = Literal[
    "PreToolUse",
    "PermissionRequest",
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


def _rule(text: str) -> str:
    # With a no-break space, as copied from a web page, a deny rule would never match.
    text = text.replace("\xa0", " ").strip()
    if not re.fullmatch(r"[^\s()]+\s*(\(.*\))?", text, re.DOTALL):
        raise ValueError(f"{text!r} is no rule. Write TOOL or TOOL(PATTERN), as in bash(git *).")
    return text


def _matcher(text: str) -> str:
    try:
        re.compile("" if text == "*" else text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{text!r} is no regular expression: {error}.") from None
    return text


Rule = Annotated[str, AfterValidator(_rule)]
Matcher = Annotated[str, AfterValidator(_matcher)]


class Permissions(Section):
    mode: PermissionMode | None = None
    allow: tuple[Rule, ...] = Field(
        default=(), description="Rules such as bash(git *) for what runs unasked."
    )
    ask: tuple[Rule, ...] = Field(default=(), description="Rules for what always needs approval.")
    deny: tuple[Rule, ...] = Field(default=(), description="Rules for what never runs, in any mode.")


class Sandbox(Section):
    mode: Literal["off", "workspace", "read-only"] = "off"
    network: bool = False
    writable: tuple[str, ...] = Field(default=(), description="More folders that commands may write to.")


class Hook(Section):
    type: Literal["command"] = "command"
    command: str
    timeout: PositiveFloat = Field(default=60, description="In seconds.")


class HookGroup(Section):
    matcher: Matcher = Field(
        default="", description="A regular expression for the tool's name. Empty matches all."
    )
    hooks: tuple[Hook, ...]


class McpOAuth(Section):
    """For `veil mcp login`. Most servers need none of it."""

    client_id: str | None = Field(default=None, description="For a server where clients cannot register.")
    client_secret: str | None = Field(default=None, repr=False)
    issuer: str | None = Field(default=None, description="The one authorization server to use.")
    callback_port: int | None = Field(
        default=None, ge=1, le=65535, description="Redirect to http://localhost:PORT/callback."
    )
    scopes: tuple[str, ...] | None = Field(default=None, description="Unset: those that the server suggests.")
    resource: str | None = Field(default=None, description="The audience to ask for. Unset: the server.")


class McpServer(Section):
    """Either `command` (stdio) or `url` (HTTP)."""

    type: Literal["stdio", "http", "streamable-http", "sse"] | None = Field(
        default=None, description="Needed only for `sse`, the older way to speak to a `url`."
    )
    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = Field(default={}, repr=False)
    cwd: str | None = Field(default=None, description="Where `command` runs, relative to the project.")
    roots: tuple[str, ...] | None = Field(
        default=None, description="The folders to offer it. Unset: the project, unless `args` name a folder."
    )
    url: str | None = None
    headers: dict[str, str] = Field(default={}, repr=False)
    oauth: McpOAuth = McpOAuth()
    enabled: bool = True
    enabled_tools: tuple[str, ...] | None = Field(
        default=None, description="Only these, by the server's own names for them."
    )
    disabled_tools: tuple[str, ...] = ()
    start_timeout: PositiveFloat = Field(default=30, description="To start and list its tools, in seconds.")
    timeout: PositiveFloat = Field(default=300, description="For one call, in seconds.")

    @model_validator(mode="after")
    def _one_transport(self, info: ValidationInfo) -> Self:
        if self.command and self.url:
            raise ValueError("has both `command` and `url`. Keep one.")
        # One layer may just switch off or adjust a server that another defines.
        if not (self.command or self.url) and self.enabled and info.context != "partial":
            raise ValueError("needs a `command` or a `url`.")
        return self


class Limits(Section):
    """For one task, over all its attempts."""

    max_steps: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    max_usd: PositiveFloat | None = None
    timeout: PositiveFloat | None = Field(default=None, description="In seconds.")
    max_depth: PositiveInt = Field(default=3, description="How deep agents may start other agents.")
    verify_tries: PositiveInt = Field(
        default=3, description="How often a provider may fail the check before the next one takes over."
    )
    remind_every: PositiveInt = Field(default=50, description="Steps between reminders of a task's goal.")


class Compaction(Section):
    at_percent: int = Field(default=80, ge=10, le=100, description="Compact when the window is this full.")
    oldest_percent: int = Field(
        default=50, ge=10, le=100, description="The share of the history to summarise."
    )
    model: str | None = Field(
        default=None, description="A route to write summaries. The default is the one in use."
    )
    prompt: str | None = Field(default=None, description="Replaces the instructions for the summary.")


class Web(Section):
    allow_private: bool = Field(
        default=False, description="Let web_fetch reach loopback and private addresses."
    )
    searxng_url: str | None = Field(default=None, description="Search through this SearXNG instance.")
