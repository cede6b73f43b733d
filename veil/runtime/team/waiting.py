"""One task waiting for another, in a way that cannot deadlock."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import anyio

from veil.core.asking import Approval, Asker, Postponed
from veil.core.errors import SessionBusy, StoreError, ToolError, UsageError
from veil.core.events import Event, Recorded, TurnStarted
from veil.core.messages import Notice, NoticeKind
from veil.core.tasks import Failure, Task
from veil.core.tools import ToolContext
from veil.runtime.askers import Postponing
from veil.runtime.team.relay import Relay
from veil.runtime.turns.turn import TurnState
from veil.store import waits

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime

_POLL_SECONDS = 0.2


class Waiting:
    """A waiter lends its provider's slot, and runs the awaited task itself unless a worker has it already.

    So no task waits for one that is behind it on a queue.
    """

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime, self._database = runtime, runtime.host.database
        self._asking = WeakValueDictionary[str, anyio.Lock]()
        """By the waiter's session, whose children ask one at a time."""

    async def wait(self, turn: TurnState, context: ToolContext, task: Task, *, queued: bool = False) -> Task:
        """`queued` is for a task that workers may run too, and which can wait for the user as it would there.

        Raises `ToolError` if the wait would close a circle.
        """
        pair, keep = (turn.task.task_id, task.task_id), False
        await turn.ledger.commit(also=lambda db: waits.begin(db, *pair))
        try:
            if await self._database.run(waits.is_circular, turn.task, task):
                raise ToolError(
                    f"Session {task.session_id} is waiting for you, so you cannot wait for it. "
                    "Say what you need in your answer, or use agent_send."
                )
            async with turn.slot.lent():
                return await self._see_through(turn, context, task, queued)
        except Postponed:
            keep = True  # a cancel of the parent must still find the child
            raise
        finally:
            if not keep:
                with suppress(StoreError):
                    await self._database.run(waits.end, *pair)

    async def _see_through(self, turn: TurnState, context: ToolContext, task: Task, queued: bool) -> Task:
        roster = self._runtime.tasks
        lock = self._asking.setdefault(context.session_id, anyio.Lock())
        relay = Relay(context.asker, context.call_id, task.agent, lock, questions=task.mode == "subagent")
        asker: Asker | None = relay
        if context.asker is None:
            asker = Postponing() if queued else None if task.mode == "subagent" else relay
        while True:
            task = await roster.get(task.task_id)
            for_user = isinstance(task.pending, Approval) or task.mode == "subagent"
            if task.status == "waiting" and for_user and context.asker is not None:
                await roster.move(task, "queued")
            elif task.status in ("queued", "interrupted"):
                await self._run(task, asker, _reporter(turn))
                if relay.postponed is not None:
                    raise relay.postponed
            elif task.status == "running":
                await anyio.sleep(_POLL_SECONDS)
            else:
                return task

    async def _run(self, task: Task, asker: Asker | None, listener: Callable[[Event], None]) -> None:
        try:
            await self._runtime.take(task.task_id, asker=asker, listener=listener)
        except SessionBusy:
            await anyio.sleep(_POLL_SECONDS)
        except UsageError as error:
            await self._runtime.tasks.move(task, "failed", error=Failure("error", str(error)))


def _reporter(parent: TurnState) -> Callable[[Event], None]:
    """Tells those who watch the parent that a child has started, and what goes wrong for it."""
    agent = ""

    def report(event: Event) -> None:
        nonlocal agent
        if isinstance(event, TurnStarted):
            agent = event.task.agent
            event = Notice("status", event.task.title)
        for part in event.message.parts if isinstance(event, Recorded) else [event]:
            if isinstance(part, Notice):
                kind: NoticeKind = "warning" if part.kind == "warning" else "status"
                parent.ledger.publish(Notice(kind, f"{agent}: {part.text}"))

    return report
