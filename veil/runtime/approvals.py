"""Where requests wait for a person who is not at hand, to be listed and answered later."""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import anyio

from veil.core.asking import Approval, Asker, Decision, Question, Request
from veil.core.encoding import dumps
from veil.core.errors import NotFound, UsageError
from veil.core.tasks import Task
from veil.runtime import askers
from veil.runtime.host import Host
from veil.runtime.queue.queue import Queue
from veil.runtime.stored.tasks import StoredTasks
from veil.runtime.supervisor import Supervisor
from veil.store import waits


@dataclass(frozen=True, slots=True)
class Pending:
    approval_id: str
    """Of this very request, so that a late answer never settles the task's next one."""
    task_id: str
    session_id: str
    title: str
    request: Request
    elsewhere: bool = False
    """Another process is asking its own user, so it cannot be answered here."""

    @classmethod
    def of(cls, task: Task, request: Approval | Question) -> "Pending":
        digest = hashlib.sha256(dumps([request, task.updated_at]).encode()).hexdigest()[:8]
        return cls(f"{task.task_id}-{digest}", task.task_id, task.session_id, task.title, request)


class Approvals:
    def __init__(self, host: Host, supervisor: Supervisor, tasks: StoredTasks, queue: Queue) -> None:
        self._database, self._supervisor, self._tasks, self._queue = host.database, supervisor, tasks, queue
        self._open: dict[str, tuple[Pending, Callable[[str | Decision], None]]] = {}
        """Those of turns that stay running while they wait, engines and all."""

    def asker(self, session_id: str) -> Asker:
        """For a turn that is about to start in this session."""
        return _ListedAsker(lambda request: self._wait(session_id, request))

    async def pending(self) -> list[Pending]:
        """The requests of turns that run here, then those of waiting tasks. The oldest come first."""
        found = [pending for pending, _ in self._open.values()]
        for task in reversed(await self._tasks.list(None, status="waiting")):
            asker_id = task.parent_id and await self._database.run(waits.asker_of, task.task_id)
            if task.pending and asker_id in (None, task.task_id):
                found.append(Pending.of(task, task.pending))
        return found

    async def elsewhere(self) -> list[Pending]:
        """The requests that running turns of other processes have open."""
        return [
            replace(Pending.of(task, task.pending), elsewhere=True)
            for task in reversed(await self._tasks.list(None, status="running", top_level=True))
            if task.status == "running" and task.pending and not self._supervisor.get(task.session_id)
        ]

    async def answer(self, approval_id: str, text: str | Decision) -> Task:
        """An approval takes what `askers.decision` reads. Returns the task, which then goes on.

        A `Decision` is for a plan, and can edit it or name a provider.
        """
        if isinstance(text, Decision):
            found = self._open.get(approval_id)
            if found and not (isinstance(asked := found[0].request, Approval) and asked.plan):
                raise UsageError("That request is no plan. Answer it with a text.")
        elif not text.strip():
            raise UsageError("The answer is empty.")
        if found := self._open.pop(approval_id, None):
            found[1](text)
            task = await self._tasks.get(found[0].task_id)
            return replace(task, pending=None) if task.pending == found[0].request else task
        pending = next((p for p in await self.pending() if p.approval_id == approval_id), None)
        if pending is None or isinstance(text, Decision):
            raise NotFound("No such request is open. It has been answered, or its turn has ended.")
        return await self._queue.respond(pending.task_id, text)

    async def _wait(self, session_id: str, request: Approval | Question) -> str | Decision:
        """Until it is answered. A cancellation withdraws it."""
        handle = self._supervisor.get(session_id)
        assert handle is not None, "only a running turn asks"
        pending = Pending.of(await handle.started(), request)
        send, receive = anyio.create_memory_object_stream[str | Decision](1)
        self._open[pending.approval_id] = pending, send.send_nowait
        try:
            with send, receive:
                return await receive.receive()
        finally:
            self._open.pop(pending.approval_id, None)


@dataclass(frozen=True, slots=True)
class _ListedAsker:
    wait: Callable[[Approval | Question], Awaitable[str | Decision]]

    async def approve(self, approval: Approval) -> Decision:
        answer = await self.wait(approval)
        return askers.decision(answer) if isinstance(answer, str) else answer

    async def ask(self, question: Question) -> str:
        answer = await self.wait(question)
        assert isinstance(answer, str), "only a plan takes a decision"
        return answer
