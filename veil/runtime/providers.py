"""The providers as a whole: who is in cooldown, and who is in working order."""

from collections.abc import Sequence
from dataclasses import dataclass

import anyio

from veil.core.engine import Finding
from veil.core.errors import VeilError, sole
from veil.core.usage import Quota
from veil.runtime import routing
from veil.runtime.host import Host
from veil.settings.loading import Configuration
from veil.store import cooldowns, quotas
from veil.store.cooldowns import Cooldown

_CHECK_SECONDS = 30


@dataclass(frozen=True, slots=True)
class ProviderStatus:
    name: str
    type: str
    model: str | None
    position: int | None
    """In the default agent's chain, from 1."""
    cooldown: Cooldown | None
    """Of its models that are in cooldown, the one that is due last."""
    quota: tuple[Quota, ...] = ()
    """How much of its plan is used, as far as that is known."""


async def statuses(host: Host, config: Configuration) -> list[ProviderStatus]:
    active = sorted((await host.database.run(cooldowns.active)).values(), key=lambda cooldown: cooldown.until)
    current = {
        cooldown.provider: cooldown
        for cooldown in active
        if cooldown.provider in config.settings.providers
        and cooldown.key == routing.resolve(config, cooldown.provider, cooldown.model).key
    }
    chain = [spelling.partition("/")[0] for spelling in routing.configured(config.settings, "default")]
    plans = await host.database.run(quotas.current)
    return [
        ProviderStatus(
            name,
            entry.type,
            entry.model,
            chain.index(name) + 1 if name in chain else None,
            current.get(name),
            tuple(plans.get(routing.resolve(config, name).account, ())),
        )
        for name, entry in config.settings.providers.items()
    ]


async def examine(host: Host, config: Configuration, names: Sequence[str]) -> dict[str, list[Finding]]:
    """What `veil doctor` reports. No token is spent."""
    redact = config.redactor()
    routes = [routing.resolve(config, name) for name in names]
    report = {name: [Finding("check", "error", f"No answer in {_CHECK_SECONDS} s.")] for name in names}

    async def check(route: routing.Route) -> None:
        try:
            async with await host.engine(route, config.cwd) as engine:
                findings = await engine.check()
        except* VeilError as group:
            findings = [Finding("settings", "error", str(sole(group)))]
        report[route.provider] = [Finding(f.topic, f.level, redact(f.text)) for f in findings]

    with anyio.move_on_after(_CHECK_SECONDS):
        async with anyio.create_task_group() as checks:
            for route in routes:
                checks.start_soon(check, route)
    return report
