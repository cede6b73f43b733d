"""What the sessions of one process share: the database, leases, events, child processes and engines."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from veil.core.engine import Binding, Engine, EngineFactory, Prewarmable, Site
from veil.core.errors import EngineError
from veil.core.events import QuotaReported
from veil.core.holding import Release, hold
from veil.core.tools import ToolSpec
from veil.process.children import Children
from veil.runtime.events import EventFeed
from veil.runtime.leases import Leases
from veil.runtime.routing import Route
from veil.settings.providers import VendorCliProvider
from veil.store import quotas
from veil.store.database import Database
from veil.store.leases import Holder

_PREWARM_SECONDS = 30


class Host:
    def __init__(
        self,
        database: Database,
        holder: Holder,
        children: Children,
        group: TaskGroup,
        engine_for: Callable[[str], EngineFactory],
    ) -> None:
        self.database, self.holder, self.children, self.group = database, holder, children, group
        self.leases = Leases(database, holder, group)
        self.events = EventFeed(database, holder)
        self._engine_for = engine_for
        self._factories: dict[str, EngineFactory] = {}
        self._places: dict[tuple[str, int], anyio.Semaphore] = {}

    async def engine(self, route: Route, cwd: Path) -> Engine:
        """A new engine, not yet entered. Its code is imported on a thread, the first time."""
        if route.fault:
            raise EngineError("unsupported", route.fault)
        if (kind := route.settings.type) not in self._factories:
            self._factories[kind] = await anyio.to_thread.run_sync(self._engine_for, kind)
        return self._factories[kind](route.settings, Site(route.provider, cwd, self.children))

    async def note_quota(self, route: Route, report: QuotaReported) -> QuotaReported:
        """Store what an engine has said of its plan. Returns that with its provider and its time."""
        quota = tuple(replace(window, reported_at=time.time()) for window in report.quota)
        await self.database.quick(quotas.report, route.account, route.provider, quota)
        await self.database.quick(quotas.note_paid, route.key, route.provider, report.paid_until)
        return replace(report, quota=quota, provider=route.provider)

    async def on_extra_usage(self, route: Route) -> bool:
        """Whether its next request is paid, since its plan is used up. Raises `quota` unless that is allowed.

        A vendor goes on to extra usage unasked and says so only afterwards, so the last report decides.
        """
        if not isinstance(route.settings, VendorCliProvider):
            return False
        until = await self.database.quick(quotas.paid_until, route.key)
        if until and not route.settings.extra_usage:
            text = 'Its plan is used up. To go on and pay for that, give the provider "extra_usage": true.'
            raise EngineError("quota", text, retry_at=until)
        return until is not None

    def slot(self, route: Route) -> "Slot":
        if (size := route.settings.max_concurrency) is None:
            return Slot()
        return Slot(self._places.setdefault((route.provider, size), anyio.Semaphore(size)))


@dataclass(slots=True)
class _Warm:
    engine: Engine
    release: Release
    has_run: bool = False
    binding: Binding | None = None
    """As this engine left it."""


@dataclass(frozen=True, slots=True)
class _Prewarming:
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    ended: anyio.Event = field(default_factory=anyio.Event)


class WarmEngines:
    """A session's engines, kept running between turns for as long as they are in step with the store."""

    def __init__(self, host: Host, cwd: Path) -> None:
        self._host, self._cwd = host, cwd
        self._warm: dict[str, _Warm] = {}
        self._prewarming: dict[str, _Prewarming] = {}
        """Kept once it has ended, so that one that failed is not tried at every step."""

    async def get(self, route: Route, binding: Binding | None) -> Engine:
        """A binding that another process or a rewind has changed means a new engine."""
        if prewarming := self._prewarming.get(route.provider):
            await prewarming.ended.wait()
        if (warm := self._warm.get(route.provider)) and (not warm.has_run or warm.binding == binding):
            return warm.engine
        await self.stop(route.provider)
        return await self._enter(route)

    def prewarm(self, route: Route, tools: Sequence[ToolSpec]) -> None:
        """Have an engine get ready in the background, unless it is running already."""
        if route.provider not in self._warm and route.provider not in self._prewarming:
            self._prewarming[route.provider] = prewarming = _Prewarming()
            self._host.group.start_soon(self._prewarm, route, tools, prewarming)

    def left(self, provider: str, binding: Binding | None) -> None:
        warm = self._warm[provider]
        warm.has_run, warm.binding = True, binding

    async def stop(self, provider: str) -> None:
        """Its processes are gone on return. Raises what the engine raised on its way out."""
        if prewarming := self._prewarming.pop(provider, None):
            prewarming.scope.cancel()
            with anyio.CancelScope(shield=True):
                await prewarming.ended.wait()
        if warm := self._warm.pop(provider, None):
            await warm.release()

    async def stop_all(self) -> None:
        async with AsyncExitStack() as stack:
            for provider in {**self._warm, **self._prewarming}:
                stack.push_async_callback(self.stop, provider)

    async def _enter(self, route: Route) -> Engine:
        engine = await self._host.engine(route, self._cwd)
        _, release = await hold(self._host.group, engine)
        self._warm[route.provider] = _Warm(engine, release)
        return engine

    async def _prewarm(self, route: Route, tools: Sequence[ToolSpec], prewarming: _Prewarming) -> None:
        """It may never get the turn. If it does, its run meets any fault again, and reports it."""
        try:
            with prewarming.scope, anyio.move_on_after(_PREWARM_SECONDS), suppress(Exception):
                if isinstance(engine := await self._enter(route), Prewarmable):
                    await engine.prewarm(route.model, tools)
        finally:
            prewarming.ended.set()


class Slot:
    """One turn's place among a provider's `max_concurrency`. Waiting for it can be cancelled."""

    def __init__(self, places: anyio.Semaphore | None = None) -> None:
        self._places = places
        self._held = False
        self._lenders = 0

    async def take(self) -> bool:
        """Returns whether it had to wait."""
        if self._places is None or self._held:
            return False
        busy = self._places.value == 0
        await self._places.acquire()
        if self._held:  # taken meanwhile by a call that ran beside this one
            self._places.release()
        self._held = True
        return busy

    def give_back(self) -> None:
        if self._places is not None and self._held:
            self._held = False
            self._places.release()

    @asynccontextmanager
    async def lent(self) -> AsyncIterator[None]:
        """For while the turn waits on another, which may need the same provider."""
        self._lenders += 1
        self.give_back()
        try:
            yield
        finally:
            self._lenders -= 1
            if not self._lenders:
                await self.take()
                if self._lenders:
                    self.give_back()
