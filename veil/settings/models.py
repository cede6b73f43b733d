"""settings.json."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    SerializeAsAny,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from veil.settings.places import Cli
from veil.settings.provider_types import typed_provider
from veil.settings.providers import Provider, Section
from veil.settings.sections import (
    Compaction,
    HookEvent,
    HookGroup,
    Limits,
    McpServer,
    Permissions,
    Sandbox,
    Web,
)


def _provider_name(name: str) -> str:
    if not name or "/" in name:
        raise ValueError("a provider needs a name with no '/', since routes are spelled provider/model.")
    return name


ProviderName = Annotated[str, AfterValidator(_provider_name)]
ProviderEntry = Annotated[SerializeAsAny[Provider], BeforeValidator(typed_provider)]


class Chain(Section):
    """Routes are spelled `provider` or `provider/model`."""

    default: str | None = None
    fallback: tuple[str, ...] | None = None


class Routing(Chain):
    per_agent: dict[str, Chain] = Field(default={})


class Budget(Section):
    daily_usd: PositiveFloat | None = Field(
        default=None, description="A cap on metered spend, over all processes."
    )
    on_exhaustion: Literal["stop", "wait"] = "stop"


class Telemetry(Section):
    """OpenTelemetry traces."""

    enabled: bool | None = Field(default=None, description="Without this, it is on if `endpoint` is set.")
    endpoint: str | None = Field(default=None, description="An OTLP/HTTP collector's address.")
    capture_content: bool = Field(
        default=False, description="Put prompts, answers, and tools' arguments and results in the spans."
    )

    @property
    def on(self) -> bool:
        return bool(self.endpoint) if self.enabled is None else self.enabled


class Worktree(Section):
    """What a task's new git worktree needs before work can start in it."""

    copy_files: tuple[str, ...] = Field(
        default=(), description="Globs of ignored files, such as .env, to copy from the project."
    )
    setup: str | None = Field(default=None, description="A shell command to run in it, such as npm ci.")


def _countdown(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError('must be a number of seconds from 0 to 3600, or "ask".') from None


class Switching(Section):
    """How `veil claude` and `veil codex` go on at a usage limit."""

    countdown: Annotated[
        Annotated[float, Field(ge=0, le=3600)] | Literal["ask"], WrapValidator(_countdown)
    ] = Field(
        default=5.0, description='Seconds in which to decline a switch, or "ask" to wait for an answer.'
    )


class Settings(Section):
    """The layers of settings, merged."""

    inherit: tuple[Cli, ...] | None = Field(
        default=None,
        description="The CLIs whose files are read. Left out, both are, but their allow rules and modes "
        "apply only where a person is at the keyboard.",
    )
    providers: dict[ProviderName, ProviderEntry] = Field(default={})
    routing: Routing = Routing()
    switch: Switching = Switching()
    permissions: Permissions = Permissions()
    sandbox: Sandbox = Sandbox()
    hooks: dict[HookEvent, tuple[HookGroup, ...]] = Field(default={})
    mcp_servers: dict[str, McpServer] = Field(default={})
    python_tools: tuple[str, ...] = Field(
        default=(), description="Functions, as file.py:name or module:name."
    )
    limits: Limits = Limits()
    budget: Budget = Budget()
    compaction: Compaction = Compaction()
    web: Web = Web()
    worktree: Worktree = Worktree()
    telemetry: Telemetry = Telemetry()
    database_url: str | None = Field(default=None, repr=False)
