"""Where requests wait for a person who is not at hand, to be listed and answered later."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import anyio

from veil.core.asking import Approval, Decision, Question, Request
from veil.core.encoding import dumps
from veil.core.tasks import Task
from veil.runtime import askers


@dataclass(frozen=True, slots=True)
class Pending:
    approval_id: str
    """Of this very request, so that a late answer never settles the task's next one."""
    task_id: str
    session_id: str
    title: str
    request: Request

    @classmethod
    def of(cls, task: Task, request: Approval | Question) -> "Pending":
        digest = hashlib.sha256(dumps([request, task.updated_at]).encode()).hexdigest()[:8]
        return cls(f"{task.task_id}-{digest}", task.task_id, task.session_id, task.title, request)


class OpenRequests:
    """The requests of turns that stay running while they wait, engines and all."""

    def __init__(self) -> None:
        self._open: dict[str, tuple[Pending, Callable[[str], None]]] = {}

    def pending(self) -> list[Pending]:
        """The oldest first."""
        return [pending for pending, _ in self._open.values()]

    def answer(self, approval_id: str, text: str) -> bool:
        """An approval's answer is read by `askers.decision`. False if no such request is open."""
        if found := self._open.pop(approval_id, None):
            found[1](text)
        return found is not None

    async def wait(self, pending: Pending) -> str:
        """Until it is answered. A cancellation withdraws it."""
        send, receive = anyio.create_memory_object_stream[str](1)
        self._open[pending.approval_id] = pending, send.send_nowait
        try:
            with send, receive:
                return await receive.receive()
        finally:
            self._open.pop(pending.approval_id, None)


class RemoteAsker:
    """An `Asker` for one turn. `task` gives that turn, once it has started."""

    def __init__(self, requests: OpenRequests, task: Callable[[], Task]) -> None:
        self._requests, self._task = requests, task

    async def approve(self, approval: Approval) -> Decision:
        return askers.decision(await self._requests.wait(Pending.of(self._task(), approval)))

    async def ask(self, question: Question) -> str:
        return await self._requests.wait(Pending.of(self._task(), question))
