"""Conversations for callers that come and go: a turn outlives the call that started it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup

from veil.core.asking import Asker
from veil.core.errors import NotFound, SessionBusy, UsageError, VeilError
from veil.core.events import Event, TurnStarted
from veil.core.messages import Image
from veil.core.tasks import Task, TurnOptions
from veil.runtime.runtime import Runtime
from veil.runtime.serving.pending import OpenRequests, Pending, RemoteAsker
from veil.runtime.session import Session
from veil.store import waits

IDLE_SECONDS = 600.0
MOST_IDLE = 8
"""Each may hold the processes of a CLI and of MCP servers."""
_ENDING_SECONDS = 0.5
"""A turn reads as ended a moment before its session is free."""

_log = logging.getLogger("veil")


class NoTurn(VeilError):
    """No turn is running in the session."""


class Remote:
    """Made by `open_remote`. Each `session_id` may be the start of an id."""

    def __init__(self, runtime: Runtime, group: TaskGroup, idle_seconds: float) -> None:
        self._requests = OpenRequests()
        self._runtime, self._group, self._idle_seconds = runtime, group, idle_seconds
        self._idle: dict[str, tuple[Session, anyio.CancelScope]] = {}
        """The longest idle first. Cancelling the scope spares the session."""
        self._busy: dict[str, anyio.Event] = {}

    async def send(
        self, session_id: str, prompt: str, options: TurnOptions, images: Sequence[Image] = ()
    ) -> Task:
        """Start a turn, and return it as soon as it runs. Raises what `Session.run` does before that."""
        id = (await self._runtime.sessions.get(session_id)).session_id
        return await self._start(id, lambda s, asker: s.run(prompt, options, images=images, asker=asker))

    async def resume(self, task_id: str, options: TurnOptions) -> Task:
        """Carry a stopped turn on: that of a chat as `send` starts one, and any other through the queue."""
        task = await self._runtime.tasks.get(task_id)
        if task.mode != "chat":
            return await self._runtime.queue.requeue(task.task_id, options)
        return await self._start(
            task.session_id, lambda s, asker: s.resume(task.task_id, options, asker=asker)
        )

    async def steer(self, session_id: str, text: str) -> Task:
        """Give the running turn a message for its next step, whichever process runs it."""
        task = await self._running(session_id)
        if (session := self._runtime.running(task.session_id)) is None:
            await self._runtime.sessions.post(task.session_id, text)
        elif not session.steer(text):
            raise NoTurn("The turn has just ended. Send the text as a message.")
        return task

    async def stop(self, session_id: str) -> Task:
        """Interrupt the running turn, whichever process runs it."""
        return await self._runtime.tasks.stop((await self._running(session_id)).task_id, "interrupted")

    async def pending(self) -> list[Pending]:
        """What waits for the user: the requests of turns that run here, then those of waiting tasks."""
        found = self._requests.pending()
        for task in reversed(await self._runtime.tasks.list(None, status="waiting")):
            if task.pending and not await self._parent_asks(task):
                found.append(Pending.of(task, task.pending))
        return found

    async def answer(self, approval_id: str, text: str) -> Task:
        """An approval takes what `askers.decision` reads. Returns the task, which then goes on."""
        if not text.strip():
            raise UsageError("The answer is empty.")
        pending = next((p for p in await self.pending() if p.approval_id == approval_id), None)
        if pending is None:
            raise NotFound("No such request is open. It has been answered, or its turn has ended.")
        if self._requests.answer(approval_id, text):
            return await self._runtime.tasks.get(pending.task_id)
        return await self._runtime.queue.respond(pending.task_id, text)

    async def release(self, session_id: str) -> None:
        """End the engines of a session that is idle here."""
        if session := self._wake(session_id):
            await session.close()

    async def _parent_asks(self, task: Task) -> bool:
        database = self._runtime.host.database
        return task.parent_id is not None and await database.run(waits.asker_of, task.task_id) != task.task_id

    async def _running(self, session_id: str) -> Task:
        info = await self._runtime.sessions.get(session_id)
        if info.task_id and (task := await self._runtime.tasks.get(info.task_id)).status == "running":
            return task
        raise NoTurn(f"No turn is running in session {info.session_id}. Send a message to start one.")

    async def _start(self, id: str, work: Callable[[Session, Asker], Awaitable[Task]]) -> Task:
        if id in self._busy:
            with anyio.move_on_after(_ENDING_SECONDS):
                await self._busy[id].wait()
        if id in self._busy:
            raise SessionBusy(f"A turn is running in session {id}. Steer it, stop it, or wait for it.")
        self._busy[id] = anyio.Event()
        started: asyncio.Future[Task] = asyncio.get_running_loop().create_future()
        self._group.start_soon(self._carry, id, work, started)
        return await asyncio.shield(started)

    async def _carry(
        self, id: str, work: Callable[[Session, Asker], Awaitable[Task]], started: asyncio.Future[Task]
    ) -> None:
        def begin(task: Task) -> None:
            if not started.done():
                started.set_result(task)

        def listen(event: Event) -> None:
            if isinstance(event, TurnStarted):
                begin(event.task)

        session = None
        try:
            session = self._wake(id) or await self._runtime.open_session(id, mode="chat")
            unsubscribe = session.subscribe(listen)
            try:
                begin(await work(session, RemoteAsker(self._requests, started.result)))
            finally:
                unsubscribe()
        except Exception as error:  # noqa: BLE001 - a bug in one turn must not end the others
            if started.done():
                _log.exception("The turn in session %s broke off.", id)
            else:
                started.set_exception(error)
        finally:
            self._busy.pop(id).set()
            if not started.done():
                started.set_exception(VeilError("Veil is stopping."))
        if session is not None:
            await self._linger(session)

    async def _linger(self, session: Session) -> None:
        """Keep its engines warm for the next turn, for a while."""
        with anyio.CancelScope() as spared:
            self._idle[session.id] = session, spared
            if len(self._idle) > MOST_IDLE:
                await self.release(next(iter(self._idle)))
            await anyio.sleep(self._idle_seconds)
        if not spared.cancel_called:
            await self.release(session.id)

    def _wake(self, session_id: str) -> Session | None:
        if (found := self._idle.pop(session_id, None)) is None:
            return None
        found[1].cancel()
        return found[0]


@asynccontextmanager
async def open_remote(runtime: Runtime, idle_seconds: float = IDLE_SECONDS) -> AsyncIterator[Remote]:
    """Leaving the block interrupts the turns that still run. They can be resumed."""
    async with anyio.create_task_group() as group:
        yield Remote(runtime, group, idle_seconds)
        group.cancel_scope.cancel()
