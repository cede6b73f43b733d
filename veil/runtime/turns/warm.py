"""A session's engines, kept running between turns for as long as they are in step with the store."""

from dataclasses import dataclass
from pathlib import Path

from veil.core.engine import Binding, Engine
from veil.core.holding import Release, hold
from veil.runtime.host import Host
from veil.runtime.router import Route


@dataclass(slots=True)
class _Warm:
    engine: Engine
    release: Release
    binding: Binding | None
    """As this engine left it."""


class WarmEngines:
    def __init__(self, host: Host, cwd: Path) -> None:
        self._host, self._cwd = host, cwd
        self._warm: dict[str, _Warm] = {}

    async def get(self, route: Route, binding: Binding | None) -> Engine:
        """A binding that another process or a rewind has changed means a new engine."""
        if (warm := self._warm.get(route.provider)) and warm.binding == binding:
            return warm.engine
        await self.stop(route.provider)
        engine = self._host.engine(route, self._cwd)
        _, release = await hold(self._host.group, engine)
        self._warm[route.provider] = _Warm(engine, release, binding)
        return engine

    def left(self, provider: str, binding: Binding | None) -> None:
        self._warm[provider].binding = binding

    async def stop(self, provider: str) -> None:
        """Its processes are gone on return."""
        if warm := self._warm.pop(provider, None):
            await warm.release()

    async def stop_all(self) -> None:
        for provider in list(self._warm):
            await self.stop(provider)
