"""Tasks that run without their caller: queueing, answering and following them."""

import math
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import anyio

from veil.core.asking import Approval
from veil.core.errors import UsageError, VeilError, ungrouped
from veil.core.messages import Image, Message
from veil.core.sessions import new_id
from veil.core.tasks import Order, Task, TurnOptions
from veil.runtime import orders
from veil.runtime.queue import names
from veil.runtime.records.roster import ACTIVE
from veil.store import tasks, waits, workers

if TYPE_CHECKING:
    from veil.runtime.queue.dispatch import Dispatch
    from veil.runtime.queue.worker import Worker
    from veil.runtime.runtime import Runtime

_POLL_SECONDS = 0.2


class Queue:
    """`Runtime.queue`. Each `task_id` may be the start of an id."""

    def __init__(self, runtime: "Runtime") -> None:
        self.worker: Worker | None = None
        """That of this process, inside `serving`."""
        self._runtime, self._host = runtime, runtime.host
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
        runtime, options = self._runtime, options or TurnOptions()
        if worktree and session_id:
            raise UsageError("A session stays in its folder, so only a new one can have a worktree.")
        place = await runtime.new_worktree() if worktree else None
        info, place, config = await runtime.locate(session_id, agent, "task", place)
        orders.check(config, info, options)
        order = Order(prompt=config.redactor()(prompt), images=tuple(images), options=options, place=place)
        await self.dispatch()  # first, so that a queue that cannot be used leaves no task behind
        task = await runtime.tasks.add(info, order)
        await self.put(task.task_id)
        return task

    async def respond(self, task_id: str, text: str) -> Task:
        """Answer a waiting task, and queue it again. An approval takes yes, always, or a reason why not.

        If the task's parent has stopped to ask on its behalf, the parent is answered and returned.
        """
        roster, database = self._runtime.tasks, self._host.database
        task = await roster.get(task_id)
        if task.status == "waiting":
            task = await roster.get(await database.run(waits.asker_of, task.task_id))
        if task.status != "waiting":
            raise UsageError(f"Task {task.task_id} is {task.status}, and waits for no answer.")
        if not text.strip():
            wanted = "yes, always, no, or a reason" if isinstance(task.pending, Approval) else "some text"
            raise UsageError(f"The answer is empty. Give {wanted}.")
        orders.check_prompt(text)
        await self.dispatch()
        if not await roster.answer(task, self._runtime.config.redactor()(text)):
            raise UsageError(f"Task {task.task_id} has just been answered or changed. Look at it again.")
        await self.put(task.task_id)
        return replace(task, status="queued")

    async def requeue(self, task_id: str, options: TurnOptions | None = None) -> Task:
        """Have a worker resume a task. One that is completed or running is returned as it is."""
        runtime = self._runtime
        task = await runtime.tasks.get(task_id)
        if task.status in ("completed", "running"):
            return task
        order = await runtime.tasks.order(task.task_id)
        order = replace(order, options=orders.overridden(order.options, options or TurnOptions()))
        config = await runtime.configuration(order.place)
        orders.check(config, await runtime.sessions.get(task.session_id), order.options)
        await self._host.database.run(tasks.reorder, task.task_id, order)
        if await runtime.tasks.move(task, "queued"):
            await self.put(task.task_id)
        return await runtime.tasks.get(task.task_id)

    async def follow(self, task_id: str) -> AsyncIterator[Message]:
        """The task's messages as they are stored, until it is neither queued nor running."""
        runtime, seq = self._runtime, 0
        while True:
            task = await runtime.tasks.get(task_id)
            end = math.inf if task.status in ACTIVE else task.updated_at  # its session may have gone on
            for message in await runtime.sessions.messages(task.session_id, seq):
                seq = message.seq
                if task.created_at <= message.created_at <= end:
                    yield message
            if task.status not in ACTIVE:
                return
            await anyio.sleep(_POLL_SECONDS)

    @asynccontextmanager
    async def serving(
        self, queue: str | None = None, concurrency: int | None = None
    ) -> AsyncIterator["Worker"]:
        """Work one queue, or all of them and this project's schedules, for the length of the block.

        Leaving it interrupts the running tasks, and the next worker goes on with them. A process can have
        one such block at a time.
        """
        dispatch = await self.dispatch()
        from veil.runtime.queue.worker import Worker

        worker, outer = Worker(self._runtime, dispatch, queue), self.worker
        try:
            with ungrouped():
                async with worker.working(concurrency):
                    self.worker = worker
                    yield worker
        finally:
            self.worker = outer

    async def put(self, task_id: str) -> None:
        """Hand a stored, queued task to the user's workers or, if there are none, to one of Veil's."""
        dispatch = await self.dispatch()
        queue = names.SHARED if await self.is_served(None) else names.of_environment(self._runtime.place)

        def put() -> None:
            dispatch.put(queue, [(task_id, new_id())])
            dispatch.open(queue, each=names.CONCURRENCY, keep=True)

        await anyio.to_thread.run_sync(put)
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
        place = self._runtime.place
        # -P: no module in the project may pass for one of Veil's.
        command = [sys.executable, "-P", "-m", "veil", *arguments]
        command += ["--settings", place.settings_file] if place.settings_file else []
        command += ["--trust"] if place.trust else []
        log = self._runtime.config.home / "logs" / "worker.log"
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

            return Dispatch(self._host.database.url, self._runtime.config.redactor())

        async with self._opening:
            if self._dispatch is None:
                self._dispatch = await anyio.to_thread.run_sync(connect)
        return self._dispatch

    def close(self) -> None:
        if self._dispatch is not None:
            self._dispatch.close()
