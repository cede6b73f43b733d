"""Follows one run of a UI: which session the user is in, what that gains, and whether it hits a limit."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from anyio.to_thread import run_sync

from veil.core.errors import NotFound, SessionBusy, StoreError, describe_bug
from veil.core.messages import JsonObject
from veil.core.tasks import PermissionMode
from veil.relay.guard import Guard
from veil.runtime.routing import Route

if TYPE_CHECKING:
    from veil.relay.records import Records
    from veil.store.links import Link

_POLL_SECONDS = 0.2


class SessionWatcher:
    """A `UiWatcher`. The UI may start before the store is open: `records` waits for it."""

    def __init__(
        self,
        records: Callable[[], Awaitable["Records"]],
        route: Route,
        guard_in: Callable[[Path], Guard],
        cwd: Path,
        mode: PermissionMode | None,
    ) -> None:
        self.guard = guard_in(cwd)
        self.link: Link | None = None
        self.mode = mode
        self.behind = False
        """The user has opened a session that lacks what was said elsewhere. No turn begins in it."""
        self.entries = 0
        self.fault: str | None = None
        self.on_handover: Callable[[str, JsonObject], Awaitable[Link]] | None = None
        self._records, self._route, self._guard_in, self._cwd = records, route, guard_in, cwd
        self._session: tuple[str, JsonObject, str] | None = None
        self._reading = anyio.Lock()
        self._size = -1

    async def handed_over(self, external_id: str, position: JsonObject) -> None:
        assert self.on_handover is not None
        self.link = await self.on_handover(external_id, position)

    async def entered(self, external_id: str, start: JsonObject, cwd: str, *, new: bool) -> None:
        if Path(cwd) != self._cwd:
            self.guard, self._cwd = await run_sync(self._guard_in, Path(cwd)), Path(cwd)
        self.entries += 1
        await self.read(final=True)
        if self.link is not None and self.link.external_id == external_id:
            return
        async with self._reading:
            self.link, self._session, self._size = None, (external_id, start, cwd), -1
            if not new:
                with suppress(NotFound, SessionBusy, StoreError):
                    records = await self._records()
                    link = records.unstored(self._route, *self._session)
                    self.link, self.behind = await records.resumed(link)
        if self.behind:
            await anyio.sleep_forever()

    async def until_limit(self) -> "Link":
        """Record the session until it hits a limit, or is found to be `behind`."""
        while True:
            await anyio.sleep(_POLL_SECONDS)
            hit = not self.behind and await self.read(final=False)
            if self.link is not None and (hit or self.behind):
                return self.link

    async def read(self, *, final: bool) -> bool:
        """Returns whether what is new ends with a limit. What cannot be stored now is read again later."""
        async with self._reading:
            try:
                return await self._read(final)
            except (OSError, NotFound):  # a CLI makes its log with the first message
                pass
            except (SessionBusy, StoreError) as error:
                self.fault = str(error)
            except Exception as bug:  # noqa: BLE001 - the UI works, so it stays
                self.fault = describe_bug(bug)
        return False

    async def _read(self, final: bool) -> bool:
        if not (position := self.link.position if self.link else self._session and self._session[1]):
            return False
        if (size := Path(position["path"]).stat().st_size) == self._size and not final:
            return False
        records = await self._records()
        if self.link is None:
            assert self._session is not None
            self.link = records.unstored(self._route, *self._session)
        with anyio.CancelScope(shield=True):
            self.link, growth = await records.linked.take_in(self.link, final=final, payer=self._route)
            self.mode, self._size, self.fault = growth.mode or self.mode, size, None
        return growth.limit is not None
