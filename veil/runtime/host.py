"""What the sessions of one process share: the database, leases, child processes and engines."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio.abc import TaskGroup
from sqlalchemy import Connection

from veil.core.engine import Engine, EngineFactory, Site
from veil.core.errors import EngineError, SessionBusy, StoreError
from veil.core.events import Event
from veil.core.tasks import Status
from veil.process.children import Children
from veil.runtime.router import Route
from veil.runtime.slots import Slot
from veil.store import inbox, leases, tasks
from veil.store.database import Database
from veil.store.leases import Holder

_POLL_SECONDS = 0.25
_DYING_SECONDS = 1.5
"""A killed holder counts as alive until its children are dead, which takes a moment."""


@dataclass(frozen=True, slots=True)
class Doorbell:
    """How other processes reach a running turn."""

    task_id: str
    stop: Callable[[Status], None]
    mail: Callable[[], None]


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
        self.doorbells: dict[str, Doorbell] = {}
        """By session."""
        self.followers: dict[str, list[Callable[[Event, int], None]]] = {}
        """By session. Each gets the events of any turn here, with the number of the last message so far."""
        self._engine_for = engine_for
        self._places: dict[tuple[str, int], anyio.Semaphore] = {}
        self._leased: set[str] = set()
        self._unreleased: set[str] = set()
        self._joined = False

    def engine(self, route: Route, cwd: Path) -> Engine:
        """A new engine, not yet entered."""
        if route.fault:
            raise EngineError("unsupported", route.fault)
        return self._engine_for(route.settings.type)(route.settings, Site(route.provider, cwd, self.children))

    def slot(self, route: Route) -> Slot:
        if (size := route.settings.max_concurrency) is None:
            return Slot()
        return Slot(self._places.setdefault((route.provider, size), anyio.Semaphore(size)))

    async def join(self) -> None:
        """Be known to other processes as alive, from now on."""
        if self._joined:
            return
        await self.database.run(leases.join, self.holder)
        if not self._joined:
            self._joined = True
            self.group.start_soon(self._listen)
            if self.database.networked:
                self.group.start_soon(self._beat)

    async def leave(self) -> None:
        if self._joined:
            with suppress(StoreError):  # the next process to join clears the row
                await self.database.run(leases.leave, self.holder)

    @asynccontextmanager
    async def lease(self, session_id: str) -> AsyncIterator[None]:
        """Be the session's one writer. Raises `SessionBusy`."""
        busy = SessionBusy(
            f"A turn is running in session {session_id}. Wait for it, cancel it, or fork the session."
        )
        if session_id in self._leased:
            raise busy
        self._leased.add(session_id)
        try:
            await self.join()
            deadline = anyio.current_time() + _DYING_SECONDS
            while not await self.database.quick(leases.acquire, session_id, self.holder):
                if anyio.current_time() > deadline:
                    raise busy
                await anyio.sleep(0.02)
            yield
        finally:
            self._leased.discard(session_id)
            await self._release(session_id)

    async def _release(self, session_id: str) -> None:
        self._unreleased.discard(session_id)
        try:
            await self.database.quick(leases.release, session_id, self.holder)
        except StoreError:
            self._unreleased.add(session_id)

    async def _beat(self) -> None:
        while True:
            await anyio.sleep(leases.BEAT_SECONDS)
            with suppress(StoreError):
                await self.database.run(leases.beat, self.holder)

    async def _listen(self) -> None:
        def news(connection: Connection, ids: list[str]) -> tuple[dict[str, Status], set[str]]:
            return tasks.asked_to_stop(connection), inbox.peek(connection, ids)

        while True:
            await anyio.sleep(_POLL_SECONDS)
            for session_id in list(self._unreleased):
                if session_id not in self._leased:
                    await self._release(session_id)
            if not (doorbells := dict(self.doorbells)):
                continue
            with suppress(StoreError):  # the turns meet the same fault, and report it
                stops, mail = await self.database.quick(news, list(doorbells))
                for session_id, doorbell in doorbells.items():
                    if doorbell.task_id in stops:
                        doorbell.stop(stops[doorbell.task_id])
                    if session_id in mail:
                        doorbell.mail()
