"""Which providers a turn may run on, in what order, and how long one cools down after failing. Pure."""

import hashlib
from dataclasses import dataclass, replace

from veil.core.errors import EngineError, ErrorKind, SettingsError
from veil.core.tasks import Choices, PermissionMode, TurnOptions
from veil.settings.agent import Agent
from veil.settings.loading import Configuration
from veil.settings.models import Settings
from veil.settings.providers import Provider

_COOLDOWN: dict[ErrorKind, float] = {
    "rate_limit": 60,
    "quota": 3600,
    "auth": 300,
    "unavailable": 60,
    "crashed": 60,
    "silent": 120,
}
"""Seconds, where the provider states no time. The other kinds say nothing about the next request."""
_LONGEST_COOLDOWN = 32 * 24 * 3600


@dataclass(frozen=True, slots=True)
class Route:
    provider: str
    model: str | None
    effort: str | None
    settings: Provider
    fault: str | None = None
    """Why the entry cannot be used, such as a variable that is not set."""

    @property
    def key(self) -> str:
        """Names its cooldown. Another key or address is another account, which has not failed yet."""
        paying = getattr(self.settings, "extra_usage", False)  # allowing it ends a spent plan's cooldown
        return self._digest(self.model) + ("+" if paying else "")

    @property
    def account(self) -> str:
        """Names its plan, which all its models draw on."""
        return self._digest(None)

    def _digest(self, model: str | None) -> str:
        account = [getattr(self.settings, name, None) for name in ("base_url", "api_key", "path", "command")]
        return hashlib.sha256(repr((self.provider, model, account)).encode()).hexdigest()[:16]


def configured(settings: Settings, agent: str) -> list[str]:
    """The agent's chain as the settings spell it."""
    routing = settings.routing
    own = routing.per_agent.get(agent, routing)
    first = own.default or routing.default or next(iter(settings.providers))
    return [first, *((routing.fallback or ()) if own.fallback is None else own.fallback)]


def chain(config: Configuration, agent: Agent, options: TurnOptions) -> list[Route]:
    """Raises `NotFound` for an unknown provider, and `SettingsError` if none can be used."""
    spelled = configured(config.settings, agent.name)
    home = spelled[0].partition("/")[0]
    if options.race:
        spelled = list(options.race)
    elif options.provider:
        spelled = [options.provider]
    elif options.prefer:
        spelled = [options.prefer, *spelled]
    routes: dict[str, Route] = {}
    for index, spelling in enumerate(spelled):
        name, _, model = spelling.partition("/")
        chosen = options.model if index == 0 else None
        agents = agent.models.get(name) or (agent.model if name == home else None)
        route = resolve(config, name, chosen or model or agents, options.effort or agent.effort)
        routes.setdefault(route.key, route)
    faults = [route.fault for route in routes.values() if route.fault]
    if len(faults) == len(routes):
        raise SettingsError("\n".join(faults))
    return list(routes.values())


def usable(config: Configuration, choices: Choices) -> Choices:
    """Without a provider that is no longer in the settings."""
    name = (choices.provider or choices.prefer or "").partition("/")[0]
    if not name or name in config.settings.providers:
        return choices
    return replace(choices, provider=None, prefer=None, model=None)


def resolve(config: Configuration, name: str, model: str | None = None, effort: str | None = None) -> Route:
    try:
        settings, fault = config.provider(name), None
    except SettingsError as error:
        settings, fault = config.settings.providers[name], str(error)
    return Route(name, model or settings.model, effort or settings.effort, settings, fault)


def permission_mode(agent: Agent, options: TurnOptions, first: Route | None) -> PermissionMode:
    choices = (
        options.permission_mode,
        agent.permission_mode,
        first.settings.permission_mode if first else None,
    )
    return next(filter(None, choices), agent.permissions.mode or "default")


def usual_mode(config: Configuration, agent: Agent, options: TurnOptions) -> PermissionMode:
    """That of a turn with these options. Raises what `chain` does."""
    return permission_mode(agent, options, chain(config, agent, options)[0])


def cooldown_until(error: EngineError, now: float) -> float | None:
    if error.retry_at is not None and error.kind in (*_COOLDOWN, "transient"):
        return min(max(error.retry_at, now + 1), now + _LONGEST_COOLDOWN)
    return now + _COOLDOWN[error.kind] if error.kind in _COOLDOWN else None


def retry_delay(error: EngineError, retries: int, alone: bool, now: float) -> float | None:
    """Seconds until the same provider is asked again. None is to move on.

    A rate limit is waited out only by a provider that is `alone`, with nobody to hand over to.
    """
    if error.kind != "transient" and not (error.kind == "rate_limit" and alone):
        return None
    delay = min(0.5 * 2.0**retries, 8) if error.retry_at is None else max(0, error.retry_at - now)
    return delay if delay <= (60 if alone else 10) else None
