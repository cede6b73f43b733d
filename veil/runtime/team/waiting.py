"""One task waiting for another, in a way that cannot deadlock."""

from contextlib import suppress
from dataclasses import replace
from weakref import WeakValueDictionary

import anyio

from veil.core.asking import Approval, Asker, Decision, Postponed, Question
from veil.core.errors import SessionBusy, StoreError, ToolError, UsageError
from veil.core.events import (
    Event,
    Listener,
    Recorded,
    Sleeping,
    SubagentCall,
    ToolFinished,
    ToolStarted,
    TurnStarted,
)
from veil.core.messages import Message, Notice
from veil.core.tasks import Failure, Task
from veil.core.tools import ToolContext
from veil.core.usage import Usage
from veil.core.wording import clock
from veil.runtime.askers import Postponing
from veil.runtime.pool import SessionPool
from veil.runtime.stored.tasks import StoredTasks
from veil.runtime.turn.turn import RunningTurn
from veil.store import waits
from veil.store.database import write

_POLL_SECONDS = 0.2


class Waiting:
    """A waiter lends its provider's slot, and runs the awaited task itself unless a worker has it already.

    So no task waits for one that is behind it on a queue.
    """

    def __init__(self, pool: SessionPool, tasks: StoredTasks) -> None:
        self._pool, self._tasks = pool, tasks
        self._asking = WeakValueDictionary[str, anyio.Lock]()
        """By the waiter's session, whose children ask one at a time."""

    async def wait(
        self, turn: RunningTurn, context: ToolContext, task: Task, *, queued: bool = False
    ) -> Task:
        """`queued` is for a task that workers may run too, and which can wait for the user as it would there.

        Raises `ToolError` if the wait would deadlock.
        """
        state, database = turn.state, turn.state.log.host.database
        pair, keep = (state.task.task_id, task.task_id), False
        await state.log.commit(also=[write(waits.begin, *pair)])
        try:
            if await database.run(waits.is_circular, state.task, task):
                raise ToolError(
                    f"Session {task.session_id} is waiting for you, so you cannot wait for it. "
                    "Say what you need in your answer, or use agent_send."
                )
            async with turn.failover.slot.lent():
                return await self._see_through(turn, context, task, queued)
        except Postponed:
            keep = True  # a cancel of the parent must still find the child
            raise
        finally:
            with suppress(StoreError):
                if not keep:
                    await database.run(waits.end, *pair)
                children = (await self._tasks.list(None, parent_id=state.task.task_id))[::-1]
                state.change(
                    subagent_usage=sum((child.usage + child.subagent_usage for child in children), Usage()),
                    subagent_denied=tuple(
                        d for child in children for d in (*child.denied, *child.subagent_denied)
                    ),
                )

    async def _see_through(self, turn: RunningTurn, context: ToolContext, task: Task, queued: bool) -> Task:
        lock = self._asking.setdefault(context.session_id, anyio.Lock())
        relay = Relay(context.asker, context.call_id, task.agent, lock, questions=task.mode == "subagent")
        asker: Asker | None = relay
        if context.asker is None:
            asker = Postponing() if queued else None if task.mode == "subagent" else relay
        while True:
            task = await self._tasks.get(task.task_id)
            for_user = isinstance(task.pending, Approval) or task.mode == "subagent"
            if task.status == "waiting" and for_user and context.asker is not None:
                await self._tasks.move(task, "queued")
            elif task.status in ("queued", "interrupted"):
                await self._run(task, asker, _reporter(turn, context.call_id))
                if relay.postponed is not None and (await self._tasks.get(task.task_id)).status == "waiting":
                    raise relay.postponed
            elif task.status == "running":
                await anyio.sleep(_POLL_SECONDS)
            else:
                return task

    async def _run(self, task: Task, asker: Asker | None, listener: Listener) -> None:
        try:
            await self._pool.take(task.task_id, asker=asker, listener=listener)
        except SessionBusy:
            await anyio.sleep(_POLL_SECONDS)
        except UsageError as error:
            await self._tasks.move(task, "failed", error=Failure("error", str(error)))


def passed_up(name: str, event: Event) -> Notice | None:
    """What those who watch a parent are told of a notice or a sleep in its child of that name."""
    match event:
        case Notice(kind, text) | Recorded(Message(role="note", parts=(Notice(kind, text),))):
            return Notice("warning" if kind == "warning" else "status", f"{name}: {text}")
        case Sleeping(until, reason):
            return Notice("status", f"{name}: {reason} Waiting until {clock(until)}.")
    return None


def _reporter(parent: RunningTurn, call_id: str) -> Listener:
    """Tells those who watch the parent that a child has started, what it calls, and what goes wrong."""
    agent, publish = "", parent.state.log.publish

    def report(event: Event) -> None:
        nonlocal agent
        match event:
            case TurnStarted(task):
                agent = task.agent
                publish(Notice("status", f"{agent}: {task.title}"))
            case ToolStarted(call):
                publish(SubagentCall(call_id, agent, call))
            case ToolFinished(call, result):
                publish(SubagentCall(call_id, agent, call, result))
            case SubagentCall():
                publish(replace(event, call_id=call_id))
            case _ if notice := passed_up(agent, event):
                publish(notice)

    return report


class Relay:
    """The `Asker` of a child that its parent waits for.

    A request goes up under the id of the parent's call. If it is put off there, both tasks wait, and
    resuming the parent runs that call again, which brings the answer down to the child.
    """

    def __init__(
        self, above: Asker | None, call_id: str, agent: str, lock: anyio.Lock, questions: bool
    ) -> None:
        self.postponed: Postponed | None = None
        """What the parent must stop with."""
        self._above, self._call_id, self._agent = above, call_id, agent
        self._lock, self._questions = lock, questions

    async def approve(self, approval: Approval) -> Decision:
        if self._above is None:
            return Decision("deny", "It needs approval, and nobody is here to give it.")
        call, reason = replace(approval.call, id=self._call_id), f"For agent {self._agent}: {approval.reason}"
        try:
            async with self._lock:
                return await self._above.approve(replace(approval, call=call, reason=reason))
        except Postponed as postponed:
            self.postponed = postponed
            raise Postponed(approval) from None

    async def ask(self, question: Question) -> str:
        if self._above is None or not self._questions:
            raise Postponed(question)  # for the parent's agent to answer
        try:
            async with self._lock:
                return await self._above.ask(replace(question, call_id=self._call_id))
        except Postponed as postponed:
            self.postponed = postponed
            raise Postponed(question) from None
