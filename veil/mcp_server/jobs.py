"""The turns that callers have started. Each runs on after the call that started it has returned."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import anyio

from veil.core.asking import Approval, Question
from veil.core.errors import NotFound, UsageError
from veil.core.sessions import SessionInfo
from veil.core.tasks import Task, TurnOptions, narrowest
from veil.mcp_server import bounds
from veil.runtime.runtime import Runtime
from veil.runtime.session import Session
from veil.runtime.supervisor import TurnHandle

MOST_RUNNING = 8


@dataclass(frozen=True, slots=True)
class Job:
    task: Task
    """As it started."""
    after: int
    """The number of the session's last message before this turn."""
    turn: TurnHandle


class Jobs:
    """Only for the sessions of the server's folder, though the database holds those of all projects."""

    def __init__(self, runtime: Runtime, flags: TurnOptions) -> None:
        self.runtime, self.flags = runtime, flags
        self._turns: list[TurnHandle] = []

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

        def start(session: Session) -> TurnHandle:
            options = bounds.options_for(session.config, session.agent(), self.flags, wanted)
            return session.start(
                prompt, _within_choices(session, options), asker=bounds.Caller(), expand=False
            )

        return await self._launch(session_id, agent, start)

    async def resume(self, task: Task, answer: str | None = None) -> Job:
        """It gets no wider a mode than it had, nor than a new task would."""
        if isinstance(task.pending, Approval):
            raise UsageError(
                f"Task {task.task_id} waits for a person's approval, which no agent can give. "
                "Tell your user, or cancel the task."
            )
        if answer is not None and not isinstance(task.pending, Question):
            raise UsageError(f"Task {task.task_id} has asked no question. Its status is {task.status}.")
        had = (await self.runtime.tasks.request(task.task_id)).options

        def start(session: Session) -> TurnHandle:
            options = _within_choices(
                session, bounds.narrowed(session.config, session.agent(), self.flags, had)
            )
            return session.resume(task.task_id, options, asker=bounds.Caller(), answer=answer)

        return await self._launch(task.session_id, task.agent, start)

    async def _launch(
        self, session_id: str | None, agent: str | None, start: Callable[[Session], TurnHandle]
    ) -> Job:
        """Returns once the task is stored as running. What keeps it from starting is raised here."""
        after = 0

        def counted(session: Session) -> TurnHandle:
            nonlocal after
            self._turns, after = [turn for turn in self._turns if not turn.ending], session.info.last_seq
            if len(self._turns) >= MOST_RUNNING:
                raise UsageError(f"{MOST_RUNNING} tasks are running. Wait for one, or cancel one.")
            self._turns.append(start(session))
            return self._turns[-1]

        turn = await self.runtime.pool.one_turn(counted, session_id, agent, "task", self.runtime.place)
        try:
            return Job(await turn.started(), after, turn)
        except anyio.get_cancelled_exc_class():
            turn.suspend()
            raise


def _within_choices(session: Session, options: TurnOptions) -> TurnOptions:
    """No calling agent lifts the mode that a person chose for the session."""
    modes = filter(None, (options.permission_mode, session.info.choices.permission_mode))
    return replace(options, permission_mode=narrowest(*modes))
