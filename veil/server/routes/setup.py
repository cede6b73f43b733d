"""Agents, providers and what they have spent."""

from typing import Annotated

from fastapi import APIRouter, Path, Query

from veil.core.errors import NotFound
from veil.core.usage import Spend
from veil.runtime.catalog import ListedAgent, listed
from veil.runtime.providers import ProviderStatus
from veil.server.replies import Json
from veil.server.routes.common import ThePage, TheRuntime

router = APIRouter()


@router.get("/agents", response_model=list[ListedAgent], tags=["agents"])
async def list_agents(runtime: TheRuntime, page: ThePage) -> Json:
    """Those of the server's folder, each with its providers in order."""
    return page.cut(listed(await runtime.configuration()))


@router.get("/providers", response_model=list[ProviderStatus], tags=["providers"])
async def list_providers(runtime: TheRuntime, page: ThePage) -> Json:
    """With their cooldowns. No key or address is shown."""
    return page.cut(await runtime.providers())


@router.delete("/providers/{name}/cooldown", response_model=ProviderStatus, tags=["providers"])
async def clear_cooldown(runtime: TheRuntime, name: Annotated[str, Path(max_length=200)]) -> Json:
    """Let the next turn try this provider again."""
    if name not in (await runtime.configuration()).settings.providers:
        raise NotFound(f"There is no provider {name!r}. /v1/providers lists them.")
    await runtime.clear_cooldowns(name)
    return Json(next(status for status in await runtime.providers() if status.name == name))


@router.get("/usage", response_model=list[Spend], tags=["usage"])
async def report_usage(
    runtime: TheRuntime,
    page: ThePage,
    days: Annotated[int, Query(ge=1, le=36500, description="Today included.")] = 30,
) -> Json:
    """Tokens and cost by day, agent and provider, the oldest first. A cost of null is unknown."""
    return page.cut(await runtime.usage(days))
