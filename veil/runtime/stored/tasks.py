"""Stored tasks: adding, reading and stopping them, whichever process runs them."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio

from veil.core.errors import NoTurn, UsageError
from veil.core.messages import Image
from veil.core.sessions import SessionInfo, new_id
from veil.core.tasks import ACTIVE, Status, Task, TaskRequest, check_prompt
from veil.runtime.host import Host
from veil.runtime.supervisor import Supervisor
from veil.settings.places import branch_of, worktree_of
from veil.store import inbox, sessions, tasks, waits

_POLL_SECONDS = 0.1
_TITLE = 80


def new_task(
    session: SessionInfo, request: TaskRequest, task_id: str | None = None, parent_id: str | None = None
) -> Task:
    """Raises `UsageError` for a prompt that is empty or too long."""
    check_prompt(request.prompt, *request.images)
    title = " ".join(request.prompt[: 10 * _TITLE].split())
    now, worktree = time.time(), worktree_of(Path(request.place.cwd))
    return Task(
        task_id=task_id or new_id(),
        session_id=session.session_id,
        status="queued",
        title=title if len(title) <= _TITLE else title[: _TITLE - 1] + "…",
        agent=session.agent,
        mode=session.mode,
        parent_id=parent_id,
        worktree=None if worktree is None else str(worktree),
        branch=None if worktree is None else branch_of(worktree),
        created_at=now,
        updated_at=now,
    )


class StoredTasks:
    """Each `task_id` may be the start of an id. An unknown one raises `NotFound`."""

    def __init__(self, host: Host, supervisor: Supervisor) -> None:
        self._host, self._database, self._supervisor = host, host.database, supervisor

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
        top_level: bool = False,
    ) -> Sequence[Task]:
        """The newest first. Turns of a chat are left out unless asked for by session, id or status.

        `top_level` leaves out the tasks of sub-agents, batches and schedules.
        """
        return await self._database.run(
            tasks.page,
            self._host.holder,
            limit=limit,
            offset=offset,
            session_id=session_id,
            parent_id=parent_id,
            ids=ids,
            status=status,
            top_level=top_level,
        )

    async def request(self, task_id: str) -> TaskRequest:
        return (await self._database.quick(tasks.request, (await self.get(task_id)).task_id))[0]

    async def running_in(self, session_id: str) -> Task:
        """Raises `NoTurn`."""
        info = await self._database.quick(sessions.get, session_id)
        if (handle := self._supervisor.get(info.session_id)) and not handle.ending:
            return await handle.started()
        if info.task_id and (task := await self.get(info.task_id)).status == "running":
            return task
        raise NoTurn(f"No turn is running in session {info.session_id}. Send a message to start one.")

    async def steer(self, session_id: str, text: str, *images: Image) -> Task:
        """Give a session's running turn a message for its next step. Raises `NoTurn`."""
        check_prompt(text, *images)
        task = await self.running_in(session_id)
        if (handle := self._supervisor.get(task.session_id)) is None:
            await self._database.run(inbox.post, task.session_id, text, images)
        elif not handle.steer(text, *images):
            raise NoTurn("The turn has just ended. Send the text as a message.")
        return task

    async def add(
        self, session: SessionInfo, request: TaskRequest, task_id: str | None = None, queue: str | None = None
    ) -> Task:
        """Store a queued task, with its prompt redacted already, and its session if that is new."""
        task = new_task(session, request, task_id)
        await self._database.run(sessions.add_task, session, task, request, queue)
        return task

    async def move(self, task: Task, status: Status, **changes: Any) -> bool:
        """Change a task that no process is running. False if its status is no longer that of `task`."""
        changed = replace(task, status=status, updated_at=time.time(), **changes)
        return await self._database.run(tasks.move, changed, task.status)

    async def answer(self, task: Task, text: str, queue: str | None = None) -> bool:
        """Mark a waiting task as queued, with its redacted answer. False if it no longer asks that."""
        return await self._database.run(tasks.leave_answer, task, text, queue)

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
                handle = self._supervisor.get(task.session_id)
                if handle and handle.turn and handle.turn.state.task.task_id == task.task_id:
                    handle.stop(status)
                await anyio.sleep(_POLL_SECONDS / 2)
            task = await self.get(task.task_id)
        return task

    async def wait(self, task_id: str) -> Task:
        """Until it is neither queued nor running and, if it ran here, its session is free."""
        handle = self._supervisor.get((task := await self.get(task_id)).session_id)
        if handle and handle.turn and handle.turn.state.task.task_id == task.task_id:
            await handle.wait()
        while (task := await self.get(task_id)).status in ACTIVE:
            await anyio.sleep(_POLL_SECONDS)
        return task
