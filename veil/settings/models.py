"""settings.json."""

from typing import Literal

from pydantic import Field, PositiveFloat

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


class Chain(Section):
    """Routes are spelled `provider` or `provider/model`."""

    default: str | None = None
    fallback: tuple[str, ...] | None = None


class Routing(Chain):
    per_agent: dict[str, Chain] = Field({})


class Budget(Section):
    daily_usd: PositiveFloat | None = Field(None, description="A cap on metered spend, over all processes.")
    on_exhaustion: Literal["stop", "wait"] = "stop"


class Settings(Section):
    providers: dict[str, Provider] = Field({})
    routing: Routing = Routing()
    permissions: Permissions = Permissions()
    sandbox: Sandbox = Sandbox()
    hooks: dict[HookEvent, tuple[HookGroup, ...]] = Field({})
    mcp_servers: dict[str, McpServer] = Field({})
    python_tools: tuple[str, ...] = Field((), description="Functions, as file.py:name or module:name.")
    limits: Limits = Limits()
    budget: Budget = Budget()
    compaction: Compaction = Compaction()
    web: Web = Web()
    database_url: str | None = Field(None, repr=False)
