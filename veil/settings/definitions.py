"""agent.json."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from veil.core.tasks import PermissionMode
from veil.settings.mistakes import nearest
from veil.settings.providers import Section
from veil.settings.sections import Compaction, HookEvent, HookGroup, Limits, McpServer, Permissions, Sandbox


def _cron(schedule: str) -> str:
    from croniter import croniter

    if not croniter.is_valid(schedule, second_at_beginning=True, strict=True):
        example = "Weekdays at 09:00 is '0 9 * * 1-5'."
        raise ValueError(f"{schedule!r} is no cron expression that ever comes due. {example}")
    return schedule


def _zone(name: str) -> str:
    import zoneinfo

    try:
        zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        close = nearest(name, zoneinfo.available_timezones())
        hint = f"Did you mean {close!r}?" if close else "Use a name such as 'Europe/Paris'."
        raise ValueError(f"unknown time zone {name!r}. {hint}") from None
    return name


class AgentOptions(Section):
    """What an agent sets, for all modes or for one."""

    prompt: str = Field(default="", description="Instructions that follow those of AGENT.md.")
    model: str | None = Field(default=None, description="For the first provider of the agent's chain.")
    models: dict[str, str] = Field(default={}, description="By provider name. These come before `model`.")
    effort: str | None = Field(default=None, description="Reasoning effort, in the model's own words.")
    verify: str | None = Field(
        default=None, description="A shell command that must succeed before a task of this agent is done."
    )
    tools: tuple[str, ...] | None = Field(
        default=None, description="Name patterns of its tools. The default is all."
    )
    permission_mode: PermissionMode | None = Field(
        default=None, description="The same as `permissions.mode`."
    )
    permissions: Permissions = Permissions()
    sandbox: Sandbox = Sandbox()
    hooks: dict[HookEvent, tuple[HookGroup, ...]] = Field(default={})
    mcp_servers: dict[str, McpServer] = Field(default={})
    python_tools: tuple[str, ...] = Field(
        default=(), description="Functions, as file.py:name or module:name."
    )
    limits: Limits = Limits()
    compaction: Compaction = Compaction()


class Daemon(AgentOptions):
    """What an agent sets for its scheduled tasks."""

    schedule: Annotated[str, AfterValidator(_cron)] | None = Field(
        default=None, description="A cron expression."
    )
    timezone: Annotated[str, AfterValidator(_zone)] | None = Field(
        default=None, description="Such as Europe/Paris."
    )
    goal: str | None = Field(default=None, description="The prompt of each scheduled task.")

    @model_validator(mode="after")
    def _has_goal(self) -> Self:
        if self.schedule and not self.goal:
            raise ValueError("a schedule needs a `goal`, which is the prompt of each scheduled task.")
        return self


class Definition(AgentOptions):
    """An agent's options, and its overrides for each mode."""

    description: str = Field(default="", description="What it is for. Other agents choose it by this.")
    # Without validation, which would build these models' validators at every start.
    chat: AgentOptions = AgentOptions.model_construct()
    task: AgentOptions = AgentOptions.model_construct()
    subagent: AgentOptions = AgentOptions.model_construct()
    daemon: Daemon = Daemon.model_construct()
