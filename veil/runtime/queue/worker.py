"""A process that serves queues: it runs their tasks, and takes over those of dead workers."""

import itertools
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.to_thread import run_sync

from veil.core.errors import NotFound, SessionBusy, StoreError, VeilError, describe_bug, sole
from veil.core.events import TurnEnded
from veil.core.sessions import new_id
from veil.core.tasks import Failure, Task
from veil.runtime.askers import Postponing
from veil.runtime.events import Published
from veil.runtime.host import Host
from veil.runtime.pool import SessionPool
from veil.runtime.queue import names
from veil.runtime.queue.dispatch import Dispatch
from veil.runtime.queue.executor import Executor, executing
from veil.runtime.queue.schedules import Schedules
from veil.runtime.stored.tasks import StoredTasks
from veil.store import batches, leases, tasks, workers

_ROUND_SECONDS = 1.0
_CHORES_EVERY = 5
"""Rounds."""
_RETRY_SECONDS = 0.5
_MOST_FAULTS = 5
_IDLE_SECONDS = 3.0
_GIVE_UP_SECONDS = 600
"""Without a database, for a worker that Veil started."""


class Worker:
    """Made by `Queue.serving`."""

    def __init__(
        self,
        host: Host,
        pool: SessionPool,
        stored: StoredTasks,
        dispatch: Dispatch,
        schedules: Schedules,
        queue: str | None,
    ) -> None:
        self.queue = queue
        """None is all of them."""
        self.schedules = schedules
        self._host, self._pool, self._tasks, self._dispatch = host, pool, stored, dispatch
        self._database, self._me = host.database, host.holder
        self._executor: Executor | None = None

    @asynccontextmanager
    async def working(self, concurrency: int | None) -> AsyncIterator[None]:
        dispatch = self._dispatch
        await self._host.leases.join()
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
        """Return once the queue has been empty for a while, and whoever fills it knows to start another.

        Or once the database is gone.
        """
        file, seen_at = self._database.file_identity(), anyio.current_time()
        while self._database.file_identity() == file and anyio.current_time() < seen_at + _GIVE_UP_SECONDS:
            with suppress(StoreError):
                empty, seen_at = await run_sync(self._dispatch.is_empty, queue), anyio.current_time()
                if empty:
                    await anyio.sleep(_IDLE_SECONDS)
                    await self._database.run(workers.retire, self._me)
                    if await run_sync(self._dispatch.is_empty, queue):
                        return
                    await self._database.run(workers.enlist, self._me, self.queue)
                elif names.batch_of(queue) and queue not in await run_sync(self._dispatch.limits):
                    return  # it has been paused
            await anyio.sleep(_ROUND_SECONDS)

    async def _run(self, task_id: str, queue: str) -> None:
        """Return once the task has stopped, here or in whichever process has it."""
        faults, batch_id = 0, names.batch_of(queue)
        while True:
            try:
                paused = batch_id is not None and await self._database.quick(batches.at_limit, batch_id)
                if paused:
                    return
                task = await self._attempt(task_id, queue)
                if batch_id and task.status == "interrupted" and task.error and task.resets_at:
                    await run_sync(self._dispatch.shut, queue)
                    await run_sync(self._dispatch.clear, queue)
                    await self._database.run(
                        batches.pause_at_limit, batch_id, task.error.message, task.resets_at
                    )
                if task.error is not None and task.error.kind == "store":  # the loss of its lease is one
                    faults += 1
                    if faults > _MOST_FAULTS:  # each may have paid for a step that could not be stored
                        return
                    await self._tasks.move(task, "queued")
                elif task.status != "running":
                    return
            except (SessionBusy, StoreError):
                pass
            except NotFound:  # its session was deleted
                return
            await anyio.sleep(_RETRY_SECONDS)

    async def _attempt(self, task_id: str, queue: str) -> Task:
        """A task that cannot start is stored as failed."""
        # Nobody watches a batch or a schedule, and one item that waits must not hold up its whole output.
        asker = None if names.batch_of(queue) else Postponing()
        try:
            if asker is not None and (await self._tasks.get(task_id)).mode == "daemon":
                asker = None
            return await self._pool.take(task_id, asker=asker)
        except (SessionBusy, StoreError):
            raise
        except Exception as raised:  # noqa: BLE001 - one task's bug must not stop the others
            error = sole(raised)
            task = await self._tasks.get(task_id)
            if task.status in ("queued", "interrupted"):
                message = str(error) if isinstance(error, VeilError) else describe_bug(error)
                await self._tasks.move(task, "failed", error=Failure("error", message))
                ended = TurnEnded(await self._tasks.get(task_id))
                self._host.events.publish(Published(task.session_id, task_id, 0, ended))
            return task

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
                    await self._give_owed_tickets()
                    await run_sync(executor.requeue_lost, self._me.id)
                    await run_sync(self._dispatch.forget_old)
            await anyio.sleep(_ROUND_SECONDS)

    async def _recover(self, executor: Executor) -> None:
        """DBOS does not notice that a worker has died, so it is told."""
        busy = await run_sync(self._dispatch.executors)  # first, so that a newcomer does not pass for dead
        if dead := busy - await self._database.run(leases.living, self._me) - {self._me.id}:
            await run_sync(executor.recover, sorted(dead))

    async def _give_owed_tickets(self) -> None:
        for task_id, queue in await self._database.run(tasks.owed_tickets):
            if self.queue in (None, queue):
                await run_sync(self._dispatch.give_ticket, queue, task_id, new_id(), names.CONCURRENCY)
                await self._database.run(tasks.mark_ticketed, task_id)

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
