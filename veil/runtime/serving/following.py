"""Following a session, whichever process runs it.

Messages are always read from the store, so none is missed or repeated however slow the reader is. The
events of a turn in this process come in between, and are dropped when the reader falls behind.
"""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import anyio

from veil.core.errors import NotFound
from veil.core.events import Event, ReasoningDelta, Recorded, TextDelta
from veil.core.sessions import SessionInfo
from veil.core.tasks import Task
from veil.runtime.runtime import Runtime

BACKLOG = 1000
"""The passing events that wait for one reader."""
_POLL_SECONDS = 0.25
_PAGE = 20


@dataclass(frozen=True, slots=True)
class State:
    """The session and its latest turn. It follows all the messages that `session.last_seq` counts."""

    session: SessionInfo
    task: Task | None
    type: Literal["state"] = "state"


@dataclass(frozen=True, slots=True)
class Reset:
    """Messages that the reader has were taken back. Forget them all: the rest come again."""

    type: Literal["reset"] = "reset"


@dataclass(frozen=True, slots=True)
class Deleted:
    type: Literal["deleted"] = "deleted"


News = Event | State | Reset | Deleted


async def follow(runtime: Runtime, session_id: str, after: int = 0) -> AsyncGenerator[News]:
    """The messages after number `after`, a `State`, and then all that happens. Close it when done.

    `session_id` is a whole id. This ends only with `Deleted`.
    """
    reader = _Reader(runtime, session_id, after)
    with reader.listening():
        try:
            while True:
                async for news in reader.round():
                    yield news
        except NotFound:
            yield Deleted()


class _Reader:
    def __init__(self, runtime: Runtime, session_id: str, after: int) -> None:
        self._runtime, self._id, self._seq = runtime, session_id, after
        self._state: State | None = None
        self._backlog: deque[tuple[Event, int]] = deque()
        self._torn: int | None = None
        """The reply after this message has lost deltas, so its other deltas are of no use."""
        self._stirred = anyio.Event()

    @contextmanager
    def listening(self) -> Iterator[None]:
        followers = self._runtime.host.followers
        followers.setdefault(self._id, []).append(self._hear)
        try:
            yield
        finally:
            followers[self._id].remove(self._hear)
            if not followers[self._id]:
                del followers[self._id]

    def _hear(self, event: Event, seq: int) -> None:
        if len(self._backlog) >= BACKLOG:
            self._backlog.clear()
            self._torn = seq
        self._backlog.append((event, seq))
        self._stirred.set()

    async def round(self) -> AsyncIterator[News]:
        """Look at the store once, then pass events on until it is time to look again."""
        state = await self._look()
        if state != self._state:
            # What was heard before the look goes first, or its deltas would come after their message.
            async for news in self._heard():
                yield news
            async for news in self._read(state.session.last_seq, recheck=True):
                yield news
            self._state = state
            yield state
        deadline = anyio.current_time() + _POLL_SECONDS
        while (left := deadline - anyio.current_time()) > 0:
            with anyio.move_on_after(left):
                await self._stirred.wait()
            self._stirred = anyio.Event()
            async for news in self._heard():
                yield news

    async def _look(self) -> State:
        """The session is read last, so that a task that has ended has all its messages counted."""
        sessions = self._runtime.sessions
        info = await sessions.get(self._id)
        while True:
            task = await self._runtime.tasks.get(info.task_id) if info.task_id else None
            before, info = info, await sessions.get(self._id)
            if info.task_id == before.task_id:
                return State(info, task)

    async def _heard(self) -> AsyncIterator[News]:
        for _ in range(len(self._backlog)):
            if not self._backlog:
                return
            event, seq = self._backlog.popleft()
            async for news in self._read(seq):
                yield news
            stale = isinstance(event, TextDelta | ReasoningDelta) and (seq < self._seq or seq == self._torn)
            if not stale and not isinstance(event, Recorded):
                yield event

    async def _read(self, through: int, recheck: bool = False) -> AsyncIterator[Recorded | Reset]:
        """Each page starts with the last message that the reader has.

        A number is never used twice, and a rewind takes back all that follows, so that one tells whether
        the reader's copy still holds.
        """
        while recheck or self._seq < through:
            recheck, last = False, self._seq
            page = await self._runtime.sessions.messages(self._id, max(0, last - 1), _PAGE)
            if last and (not page or page[0].seq != last):
                self._seq = 0
                yield Reset()
                continue
            if not (new := [message for message in page if last < message.seq <= through]):
                return
            for message in new:
                self._seq = message.seq
                yield Recorded(message)
