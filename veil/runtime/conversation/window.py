"""A model's context window: as it is set or listed, and as the provider has since shown it to be."""

import time
from typing import Self

from veil.core.engine import Engine, WindowSource
from veil.runtime.routing import Route
from veil.store import windows
from veil.store.database import Database
from veil.store.windows import LearnedWindow

_REFUSAL_SECONDS = 7 * 24 * 3600
"""A window can grow with no sign of it. Trying costs one refused request."""
_LEAST_STATED = 1000
_LEAST_INFERRED = 8000
"""A smaller request was more likely refused for another reason, as was one of half the expected window."""


class ContextWindow:
    def __init__(
        self, database: Database, route: Route, expected: int | None, learned: LearnedWindow | None
    ) -> None:
        self._database, self._route, self._expected, self._learned = database, route, expected, learned

    @classmethod
    async def of(cls, database: Database, route: Route, engine: Engine) -> Self:
        """`engine` must have been entered."""
        expected = route.settings.context_window
        if not expected and isinstance(engine, WindowSource):
            expected = await engine.context_window(route.model)
        expected = expected or engine.capabilities.context_window
        learned = await database.quick(windows.get, route.key)
        stale = learned and learned.refused_at and learned.refused_at < time.time() - _REFUSAL_SECONDS
        holds = learned and learned.expected == expected and not stale
        return cls(database, route, expected, learned if holds else None)

    @property
    def tokens(self) -> int | None:
        return self._learned.tokens if self._learned else self._expected

    async def reported(self, tokens: int | None) -> bool:
        """The engine has named it. Returns whether that is news.

        The settings outrank it, and so does a refusal of less.
        """
        capped = self._learned and self._learned.refused_at and self._learned.tokens < (tokens or 0)
        if not tokens or tokens == self.tokens or capped or self._route.settings.context_window:
            return False
        await self._learn(tokens, None)
        return True

    async def refused(self, size: int, stated: int | None) -> None:
        """A request of about `size` tokens was too long, so the window is at most that."""
        inferred = size, max(_LEAST_INFERRED, (self._expected or 0) // 2)
        tokens, least = (stated, _LEAST_STATED) if stated else inferred
        if least <= tokens < (self.tokens or 2**31):
            await self._learn(tokens, time.time())

    async def _learn(self, tokens: int, refused_at: float | None) -> None:
        self._learned = LearnedWindow(self._route.key, tokens, self._expected, refused_at)
        await self._database.quick(windows.save, self._learned)
