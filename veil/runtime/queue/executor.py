"""The running DBOS of this process. Its workflows only hand their work over to the runtime's event loop."""

import asyncio
import contextvars
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from typing import Any

import anyio
from anyio.abc import TaskGroup
from dbos import DBOS, DBOSPortableJSONSerializer, ScheduleInput
from dbos import error as dbos_errors

from veil.core.errors import UsageError
from veil.core.messages import JsonObject
from veil.runtime.queue.dispatch import APPLICATION, TASK, VERSION, Dispatch, explained

_SINGLETON = threading.Lock()


class Executor:
    """Its methods block, but for `wake`. They raise `StoreError`."""

    def __init__(
        self,
        group: TaskGroup,
        task: Callable[[str, str], Awaitable[None]],
        tick: Callable[[datetime, JsonObject], Awaitable[None]],
    ) -> None:
        self._group, self._loop, self._context = group, asyncio.get_running_loop(), contextvars.copy_context()
        self._accepting = True
        self._under_way: set[str | None] = set()
        self._idle: set[str] = set()
        """The workflows that were pending here and not under way, when that was last looked at."""

        @DBOS.workflow(name=TASK, max_recovery_attempts=None)
        async def run_task(task_id: str, queue: str) -> None:
            if workflow := asyncio.current_task():  # DBOS frees the place only after this has returned
                workflow.add_done_callback(lambda _: self.wake(queue))
            await self._hand_over(lambda: task(task_id, queue))

        @DBOS.workflow(name="tick", max_recovery_attempts=None)
        async def run_tick(due: datetime, context: Any) -> None:
            await self._hand_over(lambda: tick(due, context))

        self._run_tick = run_tick

    def wake(self, queue: str) -> None:
        """Look at the queue now, not at the next poll."""
        with suppress(dbos_errors.DBOSException):  # it is not served here, or no longer
            DBOS.wake_queue(queue)

    def recover(self, executors: list[str]) -> None:
        with explained():
            DBOS.recover_workflows(executors)

    def requeue_lost(self, executor_id: str) -> None:
        """DBOS leaves a workflow pending if it cannot store its end, as on a full disk. That keeps its place.

        Call this now and then: one that is just starting or ending looks the same for a moment.
        """
        with explained():
            pending = DBOS.list_workflows(
                status="PENDING", executor_id=executor_id, load_input=False, load_output=False
            )
            idle = {w.workflow_id: w.queue_name for w in pending if w.workflow_id not in self._under_way}
            lost, self._idle = self._idle & idle.keys(), idle.keys() - self._idle
            for workflow_id in lost:
                DBOS.resume_workflow(workflow_id, queue_name=idle[workflow_id])

    def schedule(
        self, prefix: str, queue: str, wanted: Mapping[str, tuple[str, str | None, JsonObject]]
    ) -> None:
        """Make these the only schedules whose names start with `prefix`. Each is a cron, zone and context."""
        with explained():
            found = {
                entry["schedule_name"]: (entry["schedule"], entry["cron_timezone"], entry["context"])
                for entry in DBOS.list_schedules(schedule_name_prefix=prefix)
            }
            for name in found.keys() - wanted.keys():
                DBOS.delete_schedule(name)
            changed = [
                ScheduleInput(
                    schedule_name=name,
                    workflow_fn=self._run_tick,
                    schedule=cron,
                    cron_timezone=zone,
                    context=context,
                    queue_name=queue,
                )
                for name, (cron, zone, context) in wanted.items()
                if found.get(name) != (cron, zone, context)
            ]
            if changed:
                DBOS.apply_schedules(changed)

    async def _hand_over(self, work: Callable[[], Awaitable[None]]) -> None:
        """Work that is cancelled never reports back. Its workflow stays pending, for another worker."""
        done = Future[None]()
        done.set_running_or_notify_cancel()

        async def run() -> None:
            await work()
            done.set_result(None)

        def start() -> None:
            if self._accepting:
                self._group.start_soon(run)

        self._under_way.add(workflow_id := DBOS.workflow_id)
        try:
            self._loop.call_soon_threadsafe(start, context=self._context)
            await asyncio.wrap_future(done)
        finally:
            self._under_way.discard(workflow_id)

    def _launch(self, dispatch: Dispatch, executor_id: str, queue: str | None) -> None:
        with explained():
            DBOS(
                config={
                    "name": APPLICATION,
                    "application_version": VERSION,
                    "executor_id": executor_id,
                    "system_database_url": dispatch.engine.url.render_as_string(),
                    "system_database_engine": dispatch.engine,
                    "serializer": DBOSPortableJSONSerializer(),
                    "run_migrations": False,
                    "use_listen_notify": False,
                    "max_executor_threads": 2,
                    "notification_listener_polling_interval_sec": 0.1,  # `destroy` waits this out
                    "scheduler_polling_interval_sec": 5,
                    "log_level": "WARNING",
                }
            )
            if queue is not None:
                DBOS.listen_queues([queue])
            DBOS.launch()


@asynccontextmanager
async def executing(
    dispatch: Dispatch,
    executor_id: str,
    queue: str | None,
    task: Callable[[str, str], Awaitable[None]],
    tick: Callable[[datetime, JsonObject], Awaitable[None]],
) -> AsyncIterator[Executor]:
    """Take from one queue, or from all, for the length of the block. Leaving it cancels the work."""
    if not _SINGLETON.acquire(blocking=False):
        raise UsageError("This process is serving a queue already, and DBOS can run only once in it.")
    try:
        async with anyio.create_task_group() as group:
            executor = Executor(group, task, tick)
            try:
                # From a thread, so that DBOS keeps to an event loop of its own.
                await anyio.to_thread.run_sync(executor._launch, dispatch, executor_id, queue)
                yield executor
            finally:
                executor._accepting = False
                group.cancel_scope.cancel()
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(lambda: DBOS.destroy(destroy_registry=True))
        _SINGLETON.release()
