"""Follows the transcript of a running Claude Code, and cuts checkpoints from it."""

from collections.abc import Iterable, Sequence

import anyio

from veil.core.events import Bound
from veil.core.messages import JsonObject
from veil_engines.claude import blocks, transcript

_PATIENCE = 3
"""Seconds to wait for an entry. The CLI reports them every tenth of a second."""


class Journal:
    """The CLI's entries arrive apart from its other frames, and later."""

    def __init__(self, session_id: str, saved: Sequence[JsonObject], added: Sequence[JsonObject]) -> None:
        """`saved` are in the store. `added` are in the CLI's transcript too, but not yet in the store."""
        self.session_id = session_id
        self.entries = [*saved, *added]
        self._saved, self._given = len(saved), len(self.entries)
        self._grown = anyio.Event()

    def add(self, entries: Iterable[object]) -> None:
        self.entries += transcript.kept(entry for entry in entries if isinstance(entry, dict))
        self._grown.set()

    def at_start(self) -> Bound | None:
        """The checkpoint of what the CLI was started on."""
        return self._checkpoint(self._given)

    def at_end(self) -> Bound | None:
        """None if the CLI has reported no entry, since a checkpoint would then lack this very turn."""
        return self._checkpoint(len(self.entries)) if len(self.entries) > self._given else None

    async def after_results(self, call_ids: Sequence[str], *, wait: bool) -> Bound | None:
        """The checkpoint after a step's results, if they have arrived.

        The last call's must come last: each result is a child of its own call, so from any other tip the
        CLI would not find the later calls.
        """
        with anyio.move_on_after(_PATIENCE if wait else 0):
            while not set(call_ids) <= (places := self._results()).keys():
                await self._growth()
            last = max(places[call_id] for call_id in call_ids)
            return self._after(last) if last == places[call_ids[-1]] else None
        return None

    async def after_compaction(self, boundary: str) -> Bound | None:
        with anyio.move_on_after(_PATIENCE):
            while (place := self._summary(boundary)) is None:
                await self._growth()
            return self._after(place)
        return None

    async def _growth(self) -> None:
        self._grown = anyio.Event()
        await self._grown.wait()

    def _unsaved(self) -> Iterable[tuple[int, JsonObject]]:
        return enumerate(self.entries[self._saved :], self._saved)

    def _results(self) -> dict[str, int]:
        return {
            result.call_id: place
            for place, entry in self._unsaved()
            for result in blocks.results(transcript.content_of(entry))
        }

    def _summary(self, boundary: str) -> int | None:
        passed = False
        for place, entry in self._unsaved():
            passed |= entry.get("uuid") == boundary
            if passed and entry.get("isCompactSummary"):
                return place
        return None

    def _after(self, place: int) -> Bound | None:
        """With what the CLI has attached to that entry, and nothing of the next step."""
        end = place + 1
        while end < len(self.entries) and self.entries[end].get("type") not in (
            "user",
            "assistant",
            "system",
        ):
            end += 1
        return self._checkpoint(end)

    def _checkpoint(self, end: int) -> Bound | None:
        entries = tuple(self.entries[self._saved : end])
        if not (tip := transcript.tip(entries)):
            return None
        self._saved = end
        self._given = max(self._given, end)
        return Bound(self.session_id, {"tip": tip}, entries)
