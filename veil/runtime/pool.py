"""The sessions that this process has open: finding where one works, opening it, and keeping it warm."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import anyio

from veil.core.asking import Asker
from veil.core.errors import BudgetSpent, UsageError
from veil.core.events import Listener
from veil.core.sessions import SessionInfo, new_id
from veil.core.tasks import ACTIVE, AgentMode, Failure, Place, Task, TurnOptions
from veil.core.tools import Tool
from veil.runtime.configurations import Configurations
from veil.runtime.host import Host
from veil.runtime.session import Session
from veil.runtime.stored.linked import LinkedSessions
from veil.runtime.stored.tasks import StoredTasks
from veil.runtime.supervisor import Supervisor, TurnHandle
from veil.runtime.turn.limits import check_allowances
from veil.runtime.workspace.worktrees import Worktrees
from veil.settings.loading import Configuration
from veil.settings.places import find_root
from veil.store import sessions

IDLE_SECONDS = 600.0
MOST_IDLE = 8
"""Each may hold the processes of a CLI and of MCP servers."""


class SessionPool:
    """Each id may be the start of one."""

    def __init__(
        self, host: Host, supervisor: Supervisor, configurations: Configurations, tasks: StoredTasks
    ) -> None:
        self.open_sessions: list[Session] = []
        self.tools: Sequence[Tool] = ()
        """What every agent gets besides the built-in tools."""
        self.worktrees = Worktrees(host.children, configurations.report)
        self.idle_seconds = IDLE_SECONDS
        self._host, self._supervisor = host, supervisor
        self._configurations, self._tasks = configurations, tasks
        self._warm: dict[str, tuple[Session, anyio.CancelScope]] = {}
        """The longest idle first, each with the scope of its timer."""
        self._warming = anyio.Lock()

    async def locate(
        self, id: str | None, agent: str | None, mode: AgentMode | None, place: Place | None = None
    ) -> tuple[SessionInfo, Place, Configuration]:
        """The session that `open` would open, where it works and under what settings."""
        if id is None:
            place = place or self._configurations.place
            info = SessionInfo(session_id=new_id(), cwd=place.cwd)
        else:
            info = await self._host.database.quick(sessions.get, id)
            place = place or self._place_of(info)
        config = await self._configurations.get(place)
        chosen = config.agent(agent or info.agent, mode or info.mode)
        return replace(info, agent=chosen.name, mode=chosen.mode), place, config

    def place_in(self, folder: str | Path) -> Place:
        """A place for a new session. Trust that was given for this run holds only in the same project."""
        here, config, cwd = self._configurations.place, self._configurations.initial, Path(folder).resolve()
        if not cwd.is_dir():
            raise UsageError(f"There is no folder {cwd} to work in.")
        return replace(here, cwd=str(cwd), trust=here.trust and find_root(cwd, config.home) == config.root)

    async def new_worktree(self, place: Place | None = None) -> Place:
        """A place for a session in a git worktree of its own, which is made when the session opens."""
        place = place or self._configurations.place
        config = await self._configurations.get(place)
        return self.worktrees.place(config, place, new_id(), await self.worktrees.head(config))

    async def open(
        self,
        id: str | None = None,
        agent: str | None = None,
        mode: AgentMode | None = None,
        place: Place | None = None,
        *,
        attended: bool = False,
    ) -> Session:
        """A stored session, or a new one. Close it, or use `session`.

        A stored one keeps its agent and mode unless others are given, and works in its own folder if that
        exists. A new one is in task mode unless another is given.
        """
        info, place, config = await self.locate(id, agent, mode, place)
        if place.commit is not None:
            await self.worktrees.ensure(config, place.commit)
        parent = self.running(info.parent_id) if info.parent_id and info.mode == "subagent" else None
        config = replace(config, attended=parent.config.attended if parent else attended)
        session = Session(
            self._host, self._supervisor, config, info, place, self.tools, self._configurations.report
        )
        session.attended = attended
        if info.created_at:
            await LinkedSessions(self._host, config).catch_up(info.session_id)
        await session.refresh()
        self.open_sessions.append(session)
        session.closing.callback(self.open_sessions.remove, session)
        return session

    @asynccontextmanager
    async def session(
        self,
        id: str | None = None,
        agent: str | None = None,
        mode: AgentMode | None = None,
        place: Place | None = None,
    ) -> AsyncIterator[Session]:
        """`open` for the length of a block."""
        session = await self.open(id, agent, mode, place)
        try:
            yield session
        finally:
            await session.close()

    async def one_turn(
        self,
        start: Callable[[Session], TurnHandle],
        id: str | None = None,
        agent: str | None = None,
        mode: AgentMode | None = None,
        place: Place | None = None,
    ) -> TurnHandle:
        """Open a session for the turn that `start` starts in it. It closes when that has ended."""
        session = await self.open(id, agent, mode, place)
        session.one_turn = True
        try:
            return start(session)
        except BaseException:
            await session.close()
            raise

    async def resume(
        self,
        task_id: str,
        options: TurnOptions | None = None,
        *,
        asker: Asker | None = None,
        answer: str | None = None,
        listener: Listener | None = None,
    ) -> Task:
        """Run a stored task in its own folder, as `Session.resume` does, and wait for its result."""
        task = await self._tasks.get(task_id)
        if task.status == "completed":
            return task
        place = self._reach(task, (await self._tasks.request(task.task_id)).place)
        place = replace(place, settings_file=self._configurations.place.settings_file or place.settings_file)

        def start(session: Session) -> TurnHandle:
            return session.resume(task.task_id, options, asker=asker, answer=answer, listener=listener)

        return await (await self.one_turn(start, task.session_id, task.agent, task.mode, place)).result()

    async def take(self, task_id: str, *, asker: Asker | None, listener: Listener | None = None) -> Task:
        """Run a task for whoever queued it, unless it has been stopped or finished since."""
        task = await self._tasks.get(task_id)
        if task.status not in (*ACTIVE, "interrupted"):
            return task
        request = await self._tasks.request(task.task_id)
        try:  # here too, so that the rest of a batch that is over its budget starts no engine
            if task.status == "queued" and not task.attempts:
                await check_allowances(self._host.database, task.task_id, request.allowances)
        except BudgetSpent as error:
            await self._tasks.move(task, "limit", error=Failure("budget", str(error)))
            return await self._tasks.get(task.task_id)

        def start(session: Session) -> TurnHandle:
            return session.resume(task.task_id, asker=asker, listener=listener, if_due=True)

        place = self._reach(task, request.place)
        return await (await self.one_turn(start, task.session_id, task.agent, task.mode, place)).result()

    @asynccontextmanager
    async def warm(self, session_id: str, *, attended: bool = False) -> AsyncIterator[Session]:
        """A chat for callers that come and go. It stays open for a while after its last turn.

        Its chosen mode always holds. `attended` is whether this caller is a person, not a script.
        """
        async with self._warming:
            id = (await self._host.database.quick(sessions.get, session_id)).session_id
            session = (
                self._warm[id][0] if id in self._warm else await self.open(id, mode="chat", attended=True)
            )
            if id not in self._warm:
                session.warned.clear()  # the settings' warnings went to this process, not to the caller
            if not self._supervisor.get(id):
                session.config = replace(session.config, attended=attended)
            self._restart_timer(session)
        try:
            yield session
        finally:
            if id in self._warm:
                self._restart_timer(session)

    def running(self, session_id: str) -> Session | None:
        """The object that is running a turn of this session, if that is in this process."""
        return next((s for s in self.open_sessions if s.id == session_id and s.turn is not None), None)

    async def release(self, session_id: str) -> None:
        """Close a session that is kept warm here."""
        if found := self._warm.pop(session_id, None):
            found[1].cancel()
            await found[0].close()

    async def release_all(self) -> None:
        for session_id in list(self._warm):
            await self.release(session_id)

    async def close(self) -> None:
        await self._supervisor.suspend_all()
        for session in list(self.open_sessions):
            await session.close()

    def _restart_timer(self, session: Session) -> None:
        if session.id in self._warm:
            self._warm[session.id][1].cancel()
        self._warm[session.id] = session, anyio.CancelScope()
        self._host.group.start_soon(self._expire, *self._warm[session.id])

    async def _expire(self, session: Session, timer: anyio.CancelScope) -> None:
        """A task whose wait has just ended runs on though it is cancelled, so this asks the timer."""
        with timer:
            await anyio.lowlevel.checkpoint()
            while handle := self._supervisor.get(session.id):
                await handle.wait()
            if timer.cancel_called:
                return
            self._warm[session.id] = self._warm.pop(session.id)
            while len(idle := [id for id in self._warm if self._is_idle(id)]) > MOST_IDLE:
                await self.release(idle[0])
            await anyio.sleep(self.idle_seconds)
            while any(process.running for process in session.tools.processes()):
                await anyio.sleep(self.idle_seconds)
            if not timer.cancel_called:
                await self.release(session.id)

    def _is_idle(self, id: str) -> bool:
        """Closing it would stop no turn and no background process."""
        return not (
            self._supervisor.get(id) or any(each.running for each in self._warm[id][0].tools.processes())
        )

    def _reach(self, task: Task, place: Place) -> Place:
        """A stored task's place, with the trust and the settings file that this process adds."""
        here = self._configurations.place
        if place.commit is None and not Path(place.cwd).is_dir():
            raise UsageError(f"Task {task.task_id} works in {place.cwd}, and there is no such folder here.")
        trust = place.trust or (here.trust and here.cwd == place.cwd)
        return replace(place, settings_file=place.settings_file or here.settings_file, trust=trust)

    def _place_of(self, info: SessionInfo) -> Place:
        here, report = self._configurations.place, self._configurations.report
        if info.cwd == here.cwd:
            return here
        if not Path(info.cwd).is_dir():
            report(f"The session's folder {info.cwd} is not here, so it goes on in {here.cwd}.")
            return here
        report(f"The session works in its own folder, {info.cwd}.")
        trust = here.trust and Path(info.cwd).is_relative_to(self._configurations.initial.root)
        return replace(here, cwd=info.cwd, trust=trust)
