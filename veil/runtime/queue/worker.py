"""A process that serves queues: it runs their tasks, and takes over those of dead workers."""

import itertools
import logging
import math
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

import anyio
from anyio.to_thread import run_sync

from veil.core.errors import NotFound, SessionBusy, StoreError, VeilError, sole
from veil.core.events import Event, TurnEnded, TurnStarted
from veil.core.tasks import Failure, Task
from veil.runtime.askers import Postponing
from veil.runtime.queue import names
from veil.runtime.queue.dispatch import Dispatch
from veil.runtime.queue.executor import Executor, executing
from veil.runtime.queue.schedules import Schedules
from veil.store import leases, workers

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime

_ROUND_SECONDS = 1.0
_CHORES_EVERY = 5
"""Rounds."""
_RETRY_SECONDS = 0.5
_MOST_FAULTS = 5
_IDLE_SECONDS = 3.0


class Worker:
    """Made by `Queue.serving`."""

    def __init__(self, runtime: "Runtime", dispatch: Dispatch, queue: str | None) -> None:
        self.queue = queue
        """None is all of them."""
        self.watchers: list[Callable[[Task], None]] = []
        """Told when a task starts here, and when it ends."""
        self.schedules = Schedules(runtime)
        self._runtime, self._dispatch = runtime, dispatch
        self._database, self._me = runtime.host.database, runtime.host.holder
        self._executor: Executor | None = None

    @asynccontextmanager
    async def working(self, concurrency: int | None) -> AsyncIterator[None]:
        dispatch = self._dispatch
        await self._runtime.host.join()
        if self.queue is None:
            each = concurrency or names.CONCURRENCY
            await run_sync(lambda: dispatch.open(names.SHARED, each=each))
            await run_sync(lambda: dispatch.open(names.TICKS, each=1, total=1))
        async with (
            executing(dispatch, self._me.id, self.queue, self._run, self.schedules.tick) as executor,
            anyio.create_task_group() as group,
        ):
            self._executor = executor
            try:
                await self._database.run(workers.enlist, self._me, self.queue)
                await self._recover(executor)
                if self.queue is None:
                    await self.schedules.publish(executor)
                group.start_soon(self._tend, executor)
                self.wake(self.queue or names.SHARED)
                yield
            finally:
                group.cancel_scope.cancel()
                with suppress(StoreError):
                    await self._database.run(workers.retire, self._me)

    def wake(self, queue: str) -> None:
        if self._executor is not None:
            self._executor.wake(queue)

    async def until_idle(self, queue: str) -> None:
        """Return once the queue has been empty for a while, and whoever fills it knows to start another."""
        while True:
            with suppress(StoreError):
                if await run_sync(self._dispatch.is_empty, queue):
                    await anyio.sleep(_IDLE_SECONDS)
                    await self._database.run(workers.retire, self._me)
                    if await run_sync(self._dispatch.is_empty, queue):
                        return
                    await self._database.run(workers.enlist, self._me, self.queue)
                elif names.is_batch(queue) and queue not in await run_sync(self._dispatch.limits):
                    return  # it has been paused
            await anyio.sleep(_ROUND_SECONDS)

    async def _run(self, task_id: str, queue: str) -> None:
        """Return once the task has stopped, here or in whichever process has it."""
        faults = 0
        while True:
            try:
                task = await self._attempt(task_id, queue)
                if task.error is not None and task.error.kind == "store":  # the loss of its lease is one
                    faults += 1
                    if faults > _MOST_FAULTS:  # each may have paid for a step that could not be stored
                        return
                    await self._runtime.tasks.move(task, "queued")
                elif task.status != "running":
                    return
            except (SessionBusy, StoreError):
                pass
            except NotFound:  # its session was deleted
                return
            await anyio.sleep(_RETRY_SECONDS)

    async def _attempt(self, task_id: str, queue: str) -> Task:
        """A task that cannot start is stored as failed."""
        roster = self._runtime.tasks
        # Nobody watches a batch or a schedule, and one item that waits must not hold up its whole output.
        asker = None if names.is_batch(queue) else Postponing()
        try:
            if asker is not None and (await roster.get(task_id)).mode == "daemon":
                asker = None
            return await self._runtime.take(task_id, asker=asker, listener=self._listen)
        except (SessionBusy, StoreError):
            raise
        except Exception as raised:  # noqa: BLE001 - one task's bug must not stop the others
            error = sole(raised)
            if not isinstance(error, VeilError):
                logging.getLogger("veil").error("".join(traceback.format_exception(error)))
            task = await roster.get(task_id)
            if task.status in ("queued", "interrupted"):
                message = str(error) if isinstance(error, VeilError) else f"A bug in Veil: {error!r}"
                await roster.move(task, "failed", error=Failure("error", message))
                self._listen(TurnEnded(await roster.get(task_id)))
            return task

    def _listen(self, event: Event) -> None:
        if isinstance(event, TurnStarted | TurnEnded):
            for watcher in self.watchers:
                watcher(event.task)

    async def _tend(self, executor: Executor) -> None:
        alive: set[str] = set()
        for round in itertools.count():
            with suppress(StoreError):  # the next round tries again
                before, alive = alive, await self._database.run(leases.living, self._me)
                chores = round % _CHORES_EVERY == 0
                if chores or alive != before:
                    await self._recover(executor)
                await self._balance(alive != before or chores)
                if chores and self.queue is None:
                    await self._database.run(workers.enlist, self._me, None)  # it may have passed for dead
                    await self.schedules.publish(executor)
                if chores:
                    await run_sync(self._dispatch.forget_old)
            await anyio.sleep(_ROUND_SECONDS)

    async def _recover(self, executor: Executor) -> None:
        """DBOS does not notice that a worker has died, so it is told."""
        busy = await run_sync(self._dispatch.executors)  # first, so that a newcomer does not pass for dead
        if dead := busy - await self._database.run(leases.living, self._me) - {self._me.id}:
            await run_sync(executor.recover, sorted(dead))

    async def _balance(self, tidy: bool) -> None:
        """Give each worker its share of a batch, or the first to come would keep all of it."""
        for queue, (each, total) in (await run_sync(self._dispatch.limits)).items():
            if queue in (names.SHARED, names.TICKS):
                continue
            if total is not None and self.queue in (None, queue):
                serving = await self._database.run(workers.serving, self._me, queue)
                if (share := math.ceil(total / max(len(serving), 1))) != each:
                    await run_sync(self._dispatch.share, queue, share)
            if tidy and queue != self.queue:
                await run_sync(self._dispatch.shut_if_empty, queue, each, total)
