"""What every front end holds: sessions to run, and the stored ones to read."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

import anyio

from veil.core.asking import Asker
from veil.core.engine import Finding
from veil.core.errors import BudgetSpent, UsageError
from veil.core.events import Listener
from veil.core.sessions import SessionInfo, new_id
from veil.core.tasks import AgentMode, Failure, Place, Task, TurnOptions
from veil.core.tools import Tool
from veil.core.usage import Spend
from veil.runtime import providers
from veil.runtime.batch.batches import Batches
from veil.runtime.conversation.ledger import Ledger
from veil.runtime.host import Host
from veil.runtime.providers import ProviderStatus
from veil.runtime.queue.background import Queue
from veil.runtime.records.archive import Archive
from veil.runtime.records.roster import Roster
from veil.runtime.session import Session
from veil.runtime.team.crew import Crew
from veil.runtime.turns.equipment import Equipment
from veil.runtime.turns.limits import check_allowances
from veil.runtime.workspace.worktrees import Worktrees
from veil.settings.loading import Configuration, load
from veil.store import cooldowns, usage
from veil.tools.agents import agent_tools
from veil.tools.tasks import task_tools

_SETTINGS_LAST = 5
"""Seconds after which a session that opens gets the settings read afresh."""


class Runtime:
    """Made by `veil.app.open_runtime`."""

    def __init__(
        self,
        host: Host,
        config: Configuration,
        place: Place,
        tools: Sequence[Tool],
        tell: Callable[[str], None],
    ) -> None:
        self.host, self.place = host, place
        self.config = config
        """As it was read at the start, before any detection of providers."""
        self.tools = list(tools)
        """What every agent gets besides the built-in tools."""
        self.sessions, self.tasks = Archive(host), Roster(host)
        self.queue, self.batches, self.worktrees = Queue(self), Batches(self), Worktrees(host.children)
        crew = Crew(self)
        self._team_tools = *agent_tools(crew), *task_tools(crew)
        self.open_sessions: list[Session] = []
        self.observers: list[Callable[[], Listener]] = []
        """Each makes a listener for every session that opens."""
        self._tell, self._told = tell, set[str]()
        self._configurations = {place: (config, time.monotonic())}
        self._loading = anyio.Lock(fast_acquire=True)

    async def configuration(self, place: Place | None = None, *, providers: bool = True) -> Configuration:
        """With the `providers` that were found, if the settings name none. Raises `SettingsError`."""
        place = place or self.place
        async with self._loading:
            now = time.monotonic()
            self._configurations = {
                p: c for p, c in self._configurations.items() if now - c[1] < _SETTINGS_LAST
            }
            config, read_at = self._configurations.get(place) or (_load(place), now)
            self.report(*config.warnings, withheld(config))
            if providers and not config.settings.providers:
                from veil.settings.detection import detect

                config, choice = await detect(config)
                self.report(choice)
            self._configurations[place] = config, read_at
        return config

    async def locate(
        self, id: str | None, agent: str | None, mode: AgentMode | None, place: Place | None = None
    ) -> tuple[SessionInfo, Place, Configuration]:
        """The session that `open_session` would open, where it works and under what settings."""
        if id is None:
            place = place or self.place
            info = SessionInfo(session_id=new_id(), cwd=place.cwd)
        else:
            info = await self.sessions.get(id)
            place = place or self._place_of(info)
        config = await self.configuration(place)
        chosen = config.agent(agent or info.agent, mode or info.mode)
        return replace(info, agent=chosen.name, mode=chosen.mode), place, config

    async def new_worktree(self, place: Place | None = None) -> Place:
        """A place for a session in a git worktree of its own, which is made when the session opens."""
        config = await self.configuration(place)
        return self.worktrees.place(config, place or self.place, new_id(), await self.worktrees.head(config))

    async def open_session(
        self,
        id: str | None = None,
        agent: str | None = None,
        mode: AgentMode | None = None,
        place: Place | None = None,
    ) -> Session:
        """A stored session, or a new one. Close it, or use `session`.

        A stored one keeps its agent and mode unless others are given, and works in its own folder if that
        exists. A new one is in task mode unless another is given.
        """
        info, place, config = await self.locate(id, agent, mode, place)
        if place.commit is not None:
            await self.worktrees.ensure(config, place.commit)
        ledger = Ledger(self.host, info)
        equipment = Equipment(self.host, config, ledger, [*self._team_tools, *self.tools])
        session = Session(self.host, ledger, equipment, place, id is not None, self.open_sessions.remove)
        await session.refresh()
        for observer in self.observers:
            session.subscribe(observer())
        self.open_sessions.append(session)
        return session

    @asynccontextmanager
    async def session(
        self,
        id: str | None = None,
        agent: str | None = None,
        mode: AgentMode | None = None,
        place: Place | None = None,
    ) -> AsyncIterator[Session]:
        """`open_session` for the length of a block."""
        session = await self.open_session(id, agent, mode, place)
        try:
            yield session
        finally:
            await session.close()

    async def resume(
        self,
        task_id: str,
        options: TurnOptions | None = None,
        *,
        asker: Asker | None = None,
        answer: str | None = None,
        listener: Listener | None = None,
    ) -> Task:
        """Run a stored task in its own folder, as `Session.resume` does."""
        task = await self.tasks.get(task_id)
        if task.status == "completed":
            return task
        place = self._reach(task, (await self.tasks.order(task.task_id)).place)
        place = replace(place, settings_file=self.place.settings_file or place.settings_file)
        async with self.session(task.session_id, task.agent, task.mode, place) as session:
            if listener is not None:
                session.subscribe(listener)
            return await session.resume(task.task_id, options, asker=asker, answer=answer)

    async def take(self, task_id: str, *, asker: Asker | None, listener: Listener) -> Task:
        """Run a task for whoever queued it, unless it has been stopped or finished since."""
        task = await self.tasks.get(task_id)
        if task.status not in ("queued", "running", "interrupted"):
            return task
        order = await self.tasks.order(task.task_id)
        try:  # here too, so that the rest of a batch that is over its budget starts no engine
            if task.status == "queued" and not task.attempts:
                await check_allowances(self.host.database, task.task_id, order.allowances)
        except BudgetSpent as error:
            await self.tasks.move(task, "limit", error=Failure("budget", str(error)))
            return await self.tasks.get(task.task_id)
        async with self.session(
            task.session_id, task.agent, task.mode, self._reach(task, order.place)
        ) as session:
            session.subscribe(listener)
            return await session.resume(task.task_id, asker=asker, if_due=True)

    def running(self, session_id: str) -> Session | None:
        """The object that is running a turn of this session, if that is in this process."""
        return next((s for s in self.open_sessions if s.turn is not None and s.id == session_id), None)

    async def providers(self) -> list[ProviderStatus]:
        return await providers.statuses(self.host, await self.configuration())

    async def clear_cooldowns(self, provider: str | None = None) -> None:
        await self.host.database.run(cooldowns.clear, provider)

    async def doctor(self, names: Sequence[str] = ()) -> dict[str, list[Finding]]:
        config = await self.configuration()
        return await providers.examine(self.host, config, names or list(config.settings.providers))

    async def usage(self, days: int = 30) -> list[Spend]:
        """By day, agent and provider, today included."""
        return await self.host.database.run(usage.report, date.today() - timedelta(days=min(days, 36500) - 1))

    async def close(self) -> None:
        for session in list(self.open_sessions):
            await session.close()
        await self.host.leave()
        self.queue.close()

    def _reach(self, task: Task, place: Place) -> Place:
        """A stored task's place, with the trust and the settings file that this process adds."""
        if place.commit is None and not Path(place.cwd).is_dir():
            raise UsageError(f"Task {task.task_id} works in {place.cwd}, and there is no such folder here.")
        trust = place.trust or (self.place.trust and self.place.cwd == place.cwd)
        return replace(place, settings_file=place.settings_file or self.place.settings_file, trust=trust)

    def _place_of(self, info: SessionInfo) -> Place:
        if info.cwd == self.place.cwd:
            return self.place
        if not Path(info.cwd).is_dir():
            self.report(f"The session's folder {info.cwd} is not here, so it goes on in {self.place.cwd}.")
            return self.place
        self.report(f"The session works in its own folder, {info.cwd}.")
        trust = self.place.trust and Path(info.cwd).is_relative_to(self.config.root)
        return replace(self.place, cwd=info.cwd, trust=trust)

    def report(self, *lines: str) -> None:
        """Tell the user, each line once."""
        for line in lines:
            if line and line not in self._told:
                self._told.add(line)
                self._tell(line)


def _load(place: Place) -> Configuration:
    settings_file = Path(place.settings_file) if place.settings_file else None
    return load(Path(place.cwd), settings_file=settings_file, trust=place.trust)


def withheld(config: Configuration) -> str:
    """What the user should know if the folder is not trusted, or nothing."""
    if not config.withheld:
        return ""
    return (
        f"This folder is not trusted, so these do not apply: {'; '.join(config.withheld)}. Run `veil trust`."
    )
