"""What changes while a turn runs: its task, the text that waits for its next step, and what it asks."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import anyio

from veil.core.asking import Approval, Asker, Decision, Postponed, Question
from veil.core.messages import Image, Message, user_message
from veil.core.tasks import Task, TaskRequest
from veil.runtime.conversation.log import Log
from veil.runtime.workspace.recording import Recording
from veil.store import inbox, tasks
from veil.store.database import Write, write


class TurnState:
    def __init__(
        self, log: Log, task: Task, request: TaskRequest, redact: Callable[[str], str], recording: Recording
    ) -> None:
        self.log, self.task, self.request, self.redact = log, task, request, redact
        self.recording = recording
        self.ending = False
        """It takes no more steering."""
        self.suspended = False
        """It is ending because Veil or its caller is, so what it was asking stays open for a resume."""
        self._steering: list[Message] = []
        self._inbox = True

    def change(self, **changes: Any) -> None:
        self.task = replace(self.task, updated_at=time.time(), **changes)

    async def save(self, *messages: Message, also: Sequence[Write] = ()) -> None:
        """Store the task as it stands, together with these."""
        await self.log.commit(*messages, also=[write(tasks.save, self.task), *also])

    async def tell_model(self, text: str) -> None:
        await self.log.commit(user_message(self.redact(text), automatic=True))

    @property
    def steered(self) -> bool:
        """The user has written since the last step. Silent text never keeps a turn going."""
        return self._inbox or any(not message.automatic for message in self._steering)

    def steer(self, text: str, *images: Image, silent: bool = False) -> bool:
        """Keep text for the next step. False if the turn is ending."""
        if not self.ending:
            self._steering.append(user_message(self.redact(text), *images, automatic=silent))
        return not self.ending

    def check_inbox(self) -> None:
        """Another process has left text in the session's inbox."""
        self._inbox = True

    async def poll_inbox(self) -> None:
        """Before the turn ends, which may be sooner than the supervisor's next look."""
        if await self.log.host.database.quick(inbox.peek, [self.log.session_id]):
            self.check_inbox()

    async def deliver(self) -> list[Message]:
        """Store the text that waits, as user messages."""
        waiting, self._steering = self._steering, []
        delivered = await self.log.commit(*waiting) if waiting else []
        if self._inbox:
            self._inbox = False
            delivered += await self.log.collect_inbox(self.redact)
        return delivered


class RecordingAsker:
    """An `Asker` that stores its request as `Task.pending` while that is open.

    So every view can show it, and after a crash the call is known not to have run, and is asked again.
    """

    def __init__(self, asker: Asker, state: TurnState) -> None:
        self._asker, self._state = asker, state
        self._lock = anyio.Lock(fast_acquire=True)

    async def approve(self, approval: Approval) -> Decision:
        async with self._recorded(approval):
            return await self._asker.approve(approval)

    async def ask(self, question: Question) -> str:
        async with self._recorded(question):
            return await self._asker.ask(question)

    @asynccontextmanager
    async def _recorded(self, request: Approval | Question) -> AsyncIterator[None]:
        state, stays_open = self._state, False
        async with self._lock:
            state.change(pending=request)
            await state.save()
            try:
                yield
            except Postponed:
                stays_open = True
                raise
            except anyio.get_cancelled_exc_class():
                stays_open = state.suspended
                raise
            finally:
                if not stays_open:
                    state.change(pending=None)
                    await state.save()
