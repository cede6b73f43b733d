"""The owner of every turn in this process. Each runs in a task of its own, and callers get a handle.

So no cancellation reaches a turn but its own, and a bug in one turn fails that turn and nothing else.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, suppress

import anyio

from veil.core.errors import StoreError, VeilError, describe_bug, sole
from veil.core.events import Listener, TurnEnded, TurnStarted
from veil.core.messages import Image
from veil.core.tasks import Status, Task, check_prompt
from veil.runtime.host import Host
from veil.runtime.leases import busy
from veil.runtime.turn.turn import Ending, RaceRunner, RunningTurn
from veil.store import inbox, tasks

_POLL_SECONDS = 0.25

SetUp = AbstractAsyncContextManager[RunningTurn | Task]
"""Holds the session's lease. It gives the turn to run, or a task that needs no running."""


class TurnHandle:
    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self.turn: RunningTurn | None = None
        """From when it is stored as running."""
        self._instead: Task | VeilError = VeilError("Veil is stopping.")
        """What callers get if no turn begins."""
        self._stopped_as: Status = "interrupted"
        self._setting_up, self._running = anyio.CancelScope(), anyio.CancelScope()
        self._begun, self._ended = anyio.Event(), anyio.Event()

    @property
    def ending(self) -> bool:
        return self._ended.is_set() or (self.turn is not None and self.turn.state.ending)

    async def started(self) -> Task:
        """Once it is stored as running. Raises what kept it from that. Cancelling this stops nothing."""
        await self._begun.wait()
        return self._task()

    async def wait(self) -> None:
        """Until it has ended, and its session is free. Cancelling this stops nothing."""
        await self._ended.wait()

    async def result(self) -> Task:
        """How it ended. A caller that is cancelled, in whatever way, suspends it and waits for that."""
        try:
            await self.wait()
        except anyio.get_cancelled_exc_class():
            await self.close()
            raise
        return self._task()

    async def close(self) -> None:
        """Suspend it, and wait for its end. A cancellation is raised only after that, even asyncio's own."""
        self.suspend()
        try:
            with anyio.CancelScope(shield=True):
                await self.wait()
        except anyio.get_cancelled_exc_class():
            await self.close()
            raise

    def steer(self, text: str, *images: Image) -> bool:
        """Give it a user message for its next step. False if it has not begun, or is ending."""
        check_prompt(text, *images)
        return self.turn is not None and self.turn.state.steer(text, *images)

    def stop(self, status: Status = "interrupted") -> None:
        """End it with this status. One that has not begun is stored first, so it can be resumed."""
        self._stopped_as = status
        self._running.cancel()

    def suspend(self) -> None:
        """End it because nobody is left to run it. An open request is asked again at its resume."""
        if self.turn is None:
            self._setting_up.cancel()
        elif not self._running.cancel_called:
            self.turn.state.suspended = True
        self._running.cancel()

    def _task(self) -> Task:
        if self.turn is not None:
            return self.turn.state.task
        if isinstance(self._instead, Task):
            return self._instead
        raise self._instead


class Supervisor:
    def __init__(self, host: Host, race: RaceRunner) -> None:
        self._host, self._race = host, race
        self._handles: dict[str, TurnHandle] = {}
        self._polling = False

    def get(self, session_id: str) -> TurnHandle | None:
        """The session's turn, if this process runs one."""
        return self._handles.get(session_id)

    def start(
        self,
        session_id: str,
        set_up: SetUp,
        listener: Listener | None = None,
        afterwards: Callable[[], Awaitable[None]] | None = None,
    ) -> TurnHandle:
        """`listener` hears this turn alone. Raises `SessionBusy`."""
        previous = self._handles.get(session_id)
        if previous is not None and not previous.ending:
            raise busy(session_id)
        handle = self._handles[session_id] = TurnHandle(session_id)
        self._host.group.start_soon(self._own, handle, previous, set_up, listener, afterwards)
        if not self._polling:
            self._polling = True
            self._host.group.start_soon(self._poll)
        return handle

    async def suspend_all(self) -> None:
        with anyio.CancelScope(shield=True):
            while handles := list(self._handles.values()):
                for handle in handles:
                    handle.suspend()
                for handle in handles:
                    await handle.wait()

    async def _own(
        self,
        handle: TurnHandle,
        previous: TurnHandle | None,
        set_up: SetUp,
        listener: Listener | None,
        afterwards: Callable[[], Awaitable[None]] | None,
    ) -> None:
        with ExitStack() as finish:
            finish.callback(self._forget, handle)
            try:
                with handle._setting_up:
                    if previous is not None:  # it reads as ended a moment before its session is free
                        await previous.wait()
                    if listener is not None:
                        events = self._host.events
                        finish.callback(events.subscribe(lambda p: listener(p.event), handle.session_id))
                    async with set_up as turn:
                        if isinstance(turn, Task):
                            handle._instead = turn
                        else:
                            await self._run(handle, turn)
            except Exception as raised:  # noqa: BLE001 - whoever waits for the handle gets it
                error = sole(raised)
                handle._instead = error if isinstance(error, VeilError) else VeilError(describe_bug(error))
            finally:
                if handle.turn is not None:
                    log = handle.turn.state.log
                    log.publish(TurnEnded(handle.turn.state.task))
                    log.task_id = None
                if afterwards is not None:
                    await afterwards()

    async def _run(self, handle: TurnHandle, turn: RunningTurn) -> None:
        await turn.begin()
        handle.turn, ending = turn, None
        turn.state.log.publish(TurnStarted(turn.state.task))
        handle._begun.set()
        try:
            with handle._running:
                ending = await turn.run(self._race)
        except Exception as bug:  # noqa: BLE001 - it fails this turn and nothing else
            ending = turn.broken_by(bug)
        finally:
            await turn.end(ending or Ending(handle._stopped_as))

    def _forget(self, handle: TurnHandle) -> None:
        if self._handles.get(handle.session_id) is handle:
            del self._handles[handle.session_id]
        handle._begun.set()
        handle._ended.set()

    async def _poll(self) -> None:
        """Other processes reach a running turn through the store."""
        database = self._host.database
        while True:
            await anyio.sleep(_POLL_SECONDS)
            turns = [(handle, handle.turn.state) for handle in self._handles.values() if handle.turn]
            if not turns:
                continue
            with suppress(StoreError):  # the turns meet the same fault, and report it
                stops = await database.quick(tasks.asked_to_stop)
                written_to = await database.quick(inbox.peek, [handle.session_id for handle, _ in turns])
                for handle, state in turns:
                    if state.task.task_id in stops:
                        handle.stop(stops[state.task.task_id])
                    if handle.session_id in written_to:
                        state.check_inbox()
