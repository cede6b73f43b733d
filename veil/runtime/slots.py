"""A provider's `max_concurrency`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio


class Slot:
    """One turn's place among those that may use a provider at once. Waiting for it can be cancelled."""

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
