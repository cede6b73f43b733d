"""The one way to watch sessions: listeners for this process's turns, and `follow` for any process's.

A follower always reads messages from the store, so none is missed or repeated however slow it is. The
events of a turn in this process come in between, and are dropped when the follower falls behind.
"""

import logging
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

import anyio

from veil.core.errors import NotFound
from veil.core.events import (
    AttemptStarted,
    Event,
    ReasoningDelta,
    Recorded,
    TextDelta,
    TurnEnded,
    TurnStarted,
)
from veil.core.sessions import SessionInfo
from veil.core.tasks import ACTIVE, Task
from veil.store import messages, sessions, tasks
from veil.store.database import Database
from veil.store.leases import Holder

BACKLOG = 1000
"""The passing events that wait for one follower."""
_POLL_SECONDS = 0.25
_PAGE = 20


@dataclass(frozen=True, slots=True)
class Published:
    session_id: str
    task_id: str | None
    seq: int
    """The number of the session's last message so far."""
    event: Event


@dataclass(frozen=True, slots=True)
class State:
    """The session and its latest turn. It follows all the messages that `session.last_seq` counts."""

    session: SessionInfo
    task: Task | None
    type: Literal["state"] = "state"


@dataclass(frozen=True, slots=True)
class Reset:
    """Messages that the follower has were taken back. Forget them all: the rest come again."""

    type: Literal["reset"] = "reset"


@dataclass(frozen=True, slots=True)
class Deleted:
    type: Literal["deleted"] = "deleted"


News = Event | State | Reset | Deleted
Subscriber = Callable[[Published], None]


class EventFeed:
    def __init__(self, database: Database, holder: Holder) -> None:
        self.followers = 0
        self._database, self._holder = database, holder
        self._subscribers: dict[str | None, tuple[Subscriber, ...]] = {}
        self._drafts: dict[str, list[Published]] = {}
        """By session: the deltas of the reply that is being written, for whoever comes late."""

    def subscribe(self, subscriber: Subscriber, session_id: str | None = None) -> Callable[[], None]:
        """To one session, or to all. Returns the function that ends the subscription."""
        self._subscribers[session_id] = (*self._subscribers.get(session_id, ()), subscriber)

        def unsubscribe() -> None:
            if rest := tuple(s for s in self._subscribers.pop(session_id, ()) if s is not subscriber):
                self._subscribers[session_id] = rest

        return unsubscribe

    def publish(self, published: Published) -> None:
        match published.event:
            case TextDelta() | ReasoningDelta():
                self._drafts.setdefault(published.session_id, []).append(published)
            case Recorded() | AttemptStarted() | TurnEnded():
                self._drafts.pop(published.session_id, None)
        for key in published.session_id, None:
            for subscriber in self._subscribers.get(key, ()):
                try:
                    subscriber(published)
                except Exception:
                    logging.getLogger("veil").exception("A listener failed, and the turn goes on.")

    async def follow(
        self, session_id: str, after: int = 0, task_id: str | None = None
    ) -> AsyncGenerator[News]:
        """The messages after number `after`, a `State`, and then all that happens. Close it when done.

        The ids are whole ones. This ends with `Deleted`. With `task_id` it tells of that task alone, and
        ends with the `State` in which that is neither queued nor running.
        """
        if task_id and not after:
            after = await self._database.run(messages.last_before, session_id, task_id)
        follower = _Follower(self._database, self._holder, session_id, task_id, after)
        for _, run in groupby(self._drafts.get(session_id, ()), lambda delta: delta.event.type):
            follower.hear(_joined(list(run)))
        unsubscribe = self.subscribe(follower.hear, session_id)
        self.followers += 1
        try:
            while True:
                async for news in follower.round():
                    yield news
                    if task_id and isinstance(news, State) and news.task and news.task.status not in ACTIVE:
                        return
        except NotFound:
            yield Deleted()
        finally:
            self.followers -= 1
            unsubscribe()


def _joined(deltas: list[Published]) -> Published:
    events = [delta.event for delta in deltas if isinstance(delta.event, TextDelta | ReasoningDelta)]
    return replace(deltas[0], event=replace(events[0], text="".join(event.text for event in events)))


class _Follower:
    def __init__(
        self, database: Database, holder: Holder, session_id: str, task_id: str | None, after: int
    ) -> None:
        self._database, self._holder = database, holder
        self._id, self._task_id, self._seq = session_id, task_id, after
        self._state: State | None = None
        self._backlog: deque[Published] = deque()
        self._torn: int | None = None
        """The reply after this message has lost deltas, so its other deltas are of no use."""
        self._stirred = anyio.Event()

    def hear(self, published: Published) -> None:
        if self._task_id not in (None, published.task_id):
            return
        if len(self._backlog) >= BACKLOG:
            self._backlog.clear()
            self._torn = published.seq
        self._backlog.append(published)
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
                if isinstance(news, TurnStarted | TurnEnded):
                    deadline = 0

    async def _look(self) -> State:
        """The session is read last, so that a task that has ended has all its messages counted."""
        info = await self._database.quick(sessions.get, self._id)
        while True:
            task_id = self._task_id or info.task_id or await self._database.quick(tasks.queued_in, self._id)
            task = await self._database.quick(tasks.get, task_id, self._holder) if task_id else None
            before, info = info, await self._database.quick(sessions.get, self._id)
            if info.task_id == before.task_id:
                return State(info, task)

    async def _heard(self) -> AsyncIterator[News]:
        for _ in range(len(self._backlog)):
            if not self._backlog:
                return
            published = self._backlog.popleft()
            event, seq = published.event, published.seq
            async for news in self._read(seq):
                yield news
            stale = isinstance(event, TextDelta | ReasoningDelta) and (seq < self._seq or seq == self._torn)
            if not stale and not isinstance(event, Recorded):
                yield event

    async def _read(self, through: int, recheck: bool = False) -> AsyncIterator[Recorded | Reset]:
        """Each page starts with the last message that the follower has.

        A number is never used twice, and a rewind takes back all that follows, so that one tells whether
        the follower's copy still holds.
        """
        while recheck or self._seq < through:
            recheck, last = False, self._seq
            page = await self._database.run(messages.read, self._id, max(0, last - 1), _PAGE)
            if last and (not page or page[0].seq != last):
                self._seq = 0
                yield Reset()
                continue
            if not (new := [message for message in page if last < message.seq <= through]):
                return
            for message in new:
                self._seq = message.seq
                if self._task_id in (None, message.task_id):
                    yield Recorded(message)
