"""The turns that callers have started. Each runs on after the call that started it has returned."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio
from anyio.abc import TaskGroup, TaskStatus

from veil.core.asking import Approval, Asker, Question
from veil.core.errors import NotFound, UsageError
from veil.core.events import Event, TurnStarted
from veil.core.sessions import SessionInfo
from veil.core.tasks import Task, TurnOptions
from veil.mcp_server import bounds
from veil.runtime import askers
from veil.runtime.runtime import Runtime
from veil.runtime.session import Session

MOST_RUNNING = 8


@dataclass(frozen=True, slots=True)
class Job:
    task: Task
    """As it started."""
    after: int
    """The number of the session's last message before this turn."""
    interrupt: Callable[[], None]


class Jobs:
    """Only for the sessions of the server's folder, though the database holds those of all projects."""

    def __init__(self, runtime: Runtime, group: TaskGroup, flags: TurnOptions) -> None:
        self.runtime, self.flags = runtime, flags
        self._group = group
        self._places = anyio.Semaphore(MOST_RUNNING)
        self._closed: dict[str, anyio.Event] = {}
        """By task. Set when its session is free for the next turn."""

    async def task(self, task_id: str) -> Task:
        task = await self.runtime.tasks.get(task_id)
        await self.session(task.session_id)
        return task

    async def session(self, session_id: str) -> SessionInfo:
        info = await self.runtime.sessions.get(session_id)
        if info.cwd != self.runtime.place.cwd:
            raise NotFound(f"That belongs to another folder. This server works in {self.runtime.place.cwd}.")
        return info

    async def start(self, prompt: str, wanted: TurnOptions, agent: str | None, session_id: str | None) -> Job:
        if session_id is not None:
            info = await self.session(session_id)
            last = await self.runtime.tasks.get(info.task_id) if info.task_id else None
            if last is not None and last.status == "waiting":
                raise UsageError(f"Its task {last.task_id} waits for an answer. Answer or cancel that first.")

        def turn(session: Session) -> Awaitable[Task]:
            chosen = session.config.agent(session.info.agent, session.info.mode)
            options = bounds.options_for(session.config, chosen, self.flags, wanted)
            return session.run(prompt, options, asker=bounds.Caller())

        return await self._launch(session_id, agent, turn)

    async def resume(self, task: Task, answer: str | None = None) -> Job:
        """It gets no wider a mode than it had, nor than a new task would."""
        if isinstance(task.pending, Approval):
            raise UsageError(
                f"Task {task.task_id} waits for a person's approval, which no agent can give. "
                "Tell your user, or cancel the task."
            )
        asker: Asker = bounds.Caller()
        if isinstance(task.pending, Question) and answer is not None:
            asker = askers.Answered(task.pending, answer, asker)
        elif answer is not None:
            raise UsageError(f"Task {task.task_id} has asked no question. Its status is {task.status}.")
        had = (await self.runtime.tasks.order(task.task_id)).options

        def turn(session: Session) -> Awaitable[Task]:
            chosen = session.config.agent(session.info.agent, session.info.mode)
            options = bounds.narrowed(session.config, chosen, self.flags, had)
            return session.resume(task.task_id, options, asker=asker)

        return await self._launch(task.session_id, task.agent, turn)

    async def ended(self, task_id: str) -> None:
        """Wait until the task has stopped, whichever process runs it, and its session is free."""
        if closed := self._closed.get(task_id):
            await closed.wait()
        await self.runtime.tasks.wait(task_id)

    async def _launch(
        self, session_id: str | None, agent: str | None, turn: Callable[[Session], Awaitable[Task]]
    ) -> Job:
        """Returns once the task is stored as running. What keeps it from starting is raised here."""
        try:
            self._places.acquire_nowait()
        except anyio.WouldBlock:
            raise UsageError(f"{MOST_RUNNING} tasks are running. Wait for one, or cancel one.") from None

        async def run(task_status: TaskStatus[Job]) -> None:
            closed, started = anyio.Event(), list[str]()

            def announce(event: Event) -> None:
                if isinstance(event, TurnStarted):
                    started.append(event.task.task_id)
                    self._closed[event.task.task_id] = closed
                    task_status.started(Job(event.task, session.info.last_seq, session.interrupt))

            try:
                async with self.runtime.session(session_id, agent, "task", self.runtime.place) as session:
                    session.subscribe(announce)
                    task = await turn(session)
                    if not started:  # it was completed already
                        task_status.started(Job(task, session.info.last_seq, session.interrupt))
            finally:
                self._closed = {id: event for id, event in self._closed.items() if event is not closed}
                self._places.release()
                closed.set()

        job: Job = await self._group.start(run)
        return job
