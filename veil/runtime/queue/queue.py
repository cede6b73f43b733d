"""Tasks that run without their caller: queueing and answering them, and finding them a worker."""

import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

import anyio
from anyio.to_thread import run_sync

from veil.core.asking import Approval
from veil.core.errors import UsageError, VeilError, ungrouped
from veil.core.messages import Image
from veil.core.sessions import SessionInfo, new_id
from veil.core.tasks import Task, TaskRequest, TurnOptions, check_prompt
from veil.runtime.configurations import Configurations
from veil.runtime.host import Host
from veil.runtime.pool import SessionPool
from veil.runtime.queue import names
from veil.runtime.stored.tasks import StoredTasks
from veil.runtime.turn.harness import check_options
from veil.store import sessions, tasks, waits, workers

if TYPE_CHECKING:  # they import DBOS, which is slow
    from veil.runtime.queue.dispatch import Dispatch
    from veil.runtime.queue.worker import Worker


class Queue:
    """Each `task_id` may be the start of an id.

    A task and its ticket on a queue are in two databases. So the task is stored as owed a ticket, which
    a worker gives it if this process dies in between.
    """

    def __init__(
        self, host: Host, configurations: Configurations, pool: SessionPool, stored: StoredTasks
    ) -> None:
        self.worker: Worker | None = None
        """That of this process, inside `serving`."""
        self._host, self._configurations, self._pool, self._tasks = host, configurations, pool, stored
        self._dispatch: Dispatch | None = None
        self._opening = anyio.Lock()

    async def submit(
        self,
        prompt: str,
        options: TurnOptions | None = None,
        *,
        agent: str | None = None,
        session_id: str | None = None,
        images: Sequence[Image] = (),
        worktree: bool = False,
    ) -> Task:
        """Queue a task, and see that a worker runs it. Raises `UsageError` if it could never start."""
        options = (options or TurnOptions()).redacted(self._configurations.initial.redactor())
        if worktree and session_id:
            raise UsageError("A session stays in its folder, so only a new one can have a worktree.")
        place = await self._pool.new_worktree() if worktree else None
        info, place, config = await self._pool.locate(session_id, agent, "task", place)
        self._configurations.report(*await run_sync(check_options, config, info, options))
        request = TaskRequest(
            prompt=config.redactor()(prompt), expand=True, images=tuple(images), options=options, place=place
        )
        return await self.add(info, request)

    async def add(self, session: SessionInfo, request: TaskRequest, task_id: str | None = None) -> Task:
        queue = await self.choose()
        task = await self._tasks.add(session, request, task_id, queue)
        await self.put(task.task_id, queue)
        return task

    async def respond(self, task_id: str, text: str) -> Task:
        """Answer a waiting task, and queue it again. An approval takes yes, always, or a reason why not.

        If the task's parent has stopped to ask on its behalf, the parent is answered and returned.
        """
        task = await self._tasks.get(task_id)
        if task.status == "waiting":
            task = await self._tasks.get(await self._host.database.run(waits.asker_of, task.task_id))
        if task.status != "waiting":
            raise UsageError(f"Task {task.task_id} is {task.status}, and waits for no answer.")
        if not text.strip():
            wanted = "yes, always, no, or a reason" if isinstance(task.pending, Approval) else "some text"
            raise UsageError(f"The answer is empty. Give {wanted}.")
        check_prompt(text)
        queue = await self.choose()
        if not await self._tasks.answer(task, self._configurations.initial.redactor()(text), queue):
            raise UsageError(f"Task {task.task_id} has just been answered or changed. Look at it again.")
        await self.put(task.task_id, queue)
        return replace(task, status="queued")

    async def requeue(self, task_id: str, options: TurnOptions | None = None) -> Task:
        """Have a worker resume a task. One that is completed or running is returned as it is."""
        database, task = self._host.database, await self._tasks.get(task_id)
        if task.status in ("completed", "running"):
            return task
        request = await self._tasks.request(task.task_id)
        options = (options or TurnOptions()).redacted(self._configurations.initial.redactor())
        request = replace(request, options=request.options.overridden(options))
        config = await self._configurations.get(request.place)
        await run_sync(
            check_options, config, await database.run(sessions.get, task.session_id), request.options
        )
        queue = await self.choose()
        if await database.run(tasks.requeue, task, request, queue):
            await self.put(task.task_id, queue)
        return await self._tasks.get(task.task_id)

    @asynccontextmanager
    async def serving(
        self, queue: str | None = None, concurrency: int | None = None
    ) -> AsyncIterator["Worker"]:
        """Work one queue, or all of them and this project's schedules, for the length of the block.

        Leaving it interrupts the running tasks, and the next worker goes on with them. A process can have
        one such block at a time.
        """
        dispatch = await self.dispatch()
        await run_sync(import_module, "veil.runtime.queue.worker")
        from veil.runtime.queue.schedules import Schedules
        from veil.runtime.queue.worker import Worker

        schedules = Schedules(self._host, self._configurations, self._pool, self._tasks, self.add, self.put)
        worker, outer = Worker(self._host, self._pool, self._tasks, dispatch, schedules, queue), self.worker
        try:
            with ungrouped():
                async with worker.working(concurrency):
                    self.worker = worker
                    yield worker
        finally:
            self.worker = outer

    async def choose(self) -> str:
        """The queue of the user's workers or, if there are none, that of one of Veil's.

        Ask before storing a task, so that a queue that cannot be used leaves none behind.
        """
        await self.dispatch()
        return (
            names.SHARED if await self.is_served(None) else names.of_environment(self._configurations.place)
        )

    async def put(self, task_id: str, queue: str | None = None) -> None:
        """Give a stored, queued task its ticket and its worker. A cancellation waits for that."""
        with anyio.CancelScope(shield=True):
            dispatch, queue = await self.dispatch(), queue or await self.choose()
            await run_sync(dispatch.give_ticket, queue, task_id, new_id(), names.CONCURRENCY)
            await self._host.database.run(tasks.mark_ticketed, task_id)
            await self.staff(queue)

    async def is_served(self, queue: str | None) -> bool:
        """With None: whether some worker serves every queue."""
        return bool(await self._host.database.run(workers.serving, self._host.holder, queue))

    async def staff(self, queue: str) -> None:
        """Start a worker for the queue, unless it has one. That worker leaves when the queue is empty."""
        if await self.is_served(queue):
            if self.worker is not None:
                self.worker.wake(queue)
        else:
            self.detach("worker", "--queue", queue)

    def detach(self, *arguments: str) -> None:
        """Start a `veil` command that outlives this process, with the same environment and settings."""
        place = self._configurations.place
        # -P: no module in the project may pass for one of Veil's.
        command = [sys.executable, "-P", "-m", "veil", *arguments]
        command += ["--settings", place.settings_file] if place.settings_file else []
        command += ["--trust"] if place.trust else []
        log = self._configurations.initial.home / "logs" / "worker.log"
        try:
            log.parent.mkdir(mode=0o700, exist_ok=True)
            with log.open("ab") as output:
                process = subprocess.Popen(
                    command,
                    cwd=place.cwd,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        except OSError as error:
            raise VeilError(
                f"The work is queued, but no worker starts: {error}. Run `veil worker`."
            ) from None
        threading.Thread(target=process.wait, daemon=True).start()

    async def dispatch(self) -> "Dispatch":
        """The first call imports DBOS and sets its tables up."""

        def connect() -> "Dispatch":
            from veil.runtime.queue.dispatch import Dispatch

            return Dispatch(self._host.database.url, self._configurations.initial.redactor())

        async with self._opening:
            if self._dispatch is None:
                self._dispatch = await run_sync(connect)
        return self._dispatch

    def close(self) -> None:
        if self._dispatch is not None:
            self._dispatch.close()
