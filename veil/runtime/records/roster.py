"""Stored tasks: adding, reading and stopping them, whichever process runs them."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import anyio

from veil.core.errors import UsageError
from veil.core.sessions import SessionInfo
from veil.core.tasks import Order, Status, Task
from veil.runtime import orders
from veil.runtime.host import Host
from veil.store import sessions, tasks, waits

ACTIVE: tuple[Status, ...] = "queued", "running"
_POLL_SECONDS = 0.1


class Roster:
    """Each `task_id` may be the start of an id. An unknown one raises `NotFound`."""

    def __init__(self, host: Host) -> None:
        self._host, self._database = host, host.database

    async def get(self, task_id: str) -> Task:
        return await self._database.quick(tasks.get, task_id, self._host.holder)

    async def list(
        self,
        limit: int | None = 50,
        offset: int = 0,
        *,
        session_id: str | None = None,
        parent_id: str | None = None,
        ids: Collection[str] | None = None,
        status: Status | None = None,
    ) -> Sequence[Task]:
        """The newest first. Turns of a chat are left out unless asked for by session, id or status."""
        return await self._database.run(
            tasks.page,
            self._host.holder,
            limit=limit,
            offset=offset,
            session_id=session_id,
            parent_id=parent_id,
            ids=ids,
            status=status,
        )

    async def order(self, task_id: str) -> Order:
        return (await self._database.quick(tasks.order, (await self.get(task_id)).task_id))[0]

    async def add(
        self,
        session: SessionInfo,
        order: Order,
        *,
        task_id: str | None = None,
        parent_id: str | None = None,
    ) -> Task:
        """Store a queued task, and its session if that is new. `Runtime.resume` runs it.

        The prompt must be redacted already.
        """
        task = orders.new_task(session, order, task_id, parent_id)
        await self._database.run(sessions.add_task, session, task, order)
        return task

    async def move(self, task: Task, status: Status, **changes: Any) -> bool:
        """Change a task that no process is running. False if its status is no longer that of `task`."""
        changed = replace(task, status=status, updated_at=time.time(), **changes)
        return await self._database.run(tasks.move, changed, task.status)

    async def answer(self, task: Task, text: str) -> bool:
        """Mark a waiting task as queued, with its redacted answer. False if it no longer asks that."""
        return await self._database.run(tasks.leave_answer, task, text)

    async def stop(self, task_id: str, status: Status = "cancelled", patience: float = 15) -> Task:
        """Stop it and the children that it waits for. Each can still be resumed.

        Returns once they have stopped, or after `patience` seconds.
        """
        deadline = anyio.current_time() + patience
        task = await self.get(task_id)
        if task.status in ("completed", "failed"):
            raise UsageError(f"Task {task.task_id} has {task.status} already.")
        children = await self._database.run(waits.below, task.task_id)
        task = await self._stop(task, status, deadline)  # first, or it would go on without them
        for child in children:
            await self._stop(await self.get(child), status, deadline)
        return task

    async def _stop(self, task: Task, status: Status, deadline: float) -> Task:
        while task.status not in (status, "completed", "failed") and anyio.current_time() < deadline:
            if task.status != "running":
                await self.move(task, status, error=None, pending=None)
            else:
                await self._database.run(tasks.ask_to_stop, task.task_id, status)
                doorbell = self._host.doorbells.get(task.session_id)
                if doorbell and doorbell.task_id == task.task_id:
                    doorbell.stop(status)
                await anyio.sleep(_POLL_SECONDS / 2)
            task = await self.get(task.task_id)
        return task

    async def wait(self, task_id: str) -> Task:
        """Until it is neither queued nor running."""
        while (task := await self.get(task_id)).status in ACTIVE:
            await anyio.sleep(_POLL_SECONDS)
        return task
