"""One writer per session: this process's side of the leases in the store."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import TaskGroup

from veil.core.errors import SessionBusy, StoreError
from veil.store import leases
from veil.store.database import Database
from veil.store.leases import Holder

_RETRY_SECONDS = 0.25
_DYING_SECONDS = 1.5
"""A killed holder counts as alive until its children are dead, which takes a moment."""


def busy(session_id: str) -> SessionBusy:
    return SessionBusy(
        f"A turn is running in session {session_id}. Steer it, stop it, wait for it, or fork the session."
    )


class Leases:
    def __init__(self, database: Database, holder: Holder, group: TaskGroup) -> None:
        self._database, self._holder, self._group = database, holder, group
        self._held: set[str] = set()
        self._joined = False

    async def join(self) -> None:
        """Be known to other processes as alive, from now on."""
        if self._joined:
            return
        await self._database.run(leases.join, self._holder)
        if not self._joined and self._database.networked:
            self._group.start_soon(self._beat)
        self._joined = True

    async def leave(self) -> None:
        if self._joined:
            with suppress(StoreError):  # the next process to join clears the row
                await self._database.run(leases.leave, self._holder)

    @asynccontextmanager
    async def hold(self, session_id: str) -> AsyncIterator[None]:
        """Be the session's one writer. Raises `SessionBusy`."""
        if session_id in self._held:
            raise busy(session_id)
        self._held.add(session_id)
        try:
            await self.join()
            deadline = anyio.current_time() + _DYING_SECONDS
            while not await self._database.quick(leases.acquire, session_id, self._holder):
                if anyio.current_time() > deadline:
                    raise busy(session_id)
                await anyio.sleep(0.02)
            yield
        finally:
            self._held.discard(session_id)
            if not await self._release(session_id):
                self._group.start_soon(self._release_later, session_id)

    async def _release(self, session_id: str) -> bool:
        with suppress(StoreError):
            await self._database.quick(leases.release, session_id, self._holder)
            return True
        return False

    async def _release_later(self, session_id: str) -> None:
        await anyio.sleep(_RETRY_SECONDS)
        while session_id not in self._held and not await self._release(session_id):
            await anyio.sleep(_RETRY_SECONDS)

    async def _beat(self) -> None:
        while True:
            await anyio.sleep(leases.BEAT_SECONDS)
            with suppress(StoreError):
                await self._database.run(leases.beat, self._holder)
