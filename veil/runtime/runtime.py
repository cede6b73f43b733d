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
from veil.core.errors import UsageError
from veil.core.events import Listener
from veil.core.sessions import SessionInfo, new_id
from veil.core.tasks import AgentMode, Place, Task, TurnOptions
from veil.core.tools import Tool
from veil.core.usage import Spend
from veil.runtime import providers
from veil.runtime.archive import Archive
from veil.runtime.equipment import Equipment
from veil.runtime.host import Host
from veil.runtime.ledger import Ledger
from veil.runtime.providers import ProviderStatus
from veil.runtime.roster import Roster
from veil.runtime.session import Session
from veil.settings.loading import Configuration, load
from veil.store import cooldowns, usage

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
        self.open_sessions: list[Session] = []
        self.observers: list[Callable[[], Listener]] = []
        """Each makes a listener for every session that opens."""
        self._tell, self._told = tell, set[str]()
        self._configurations = {place: (config, time.monotonic())}
        self._loading = anyio.Lock(fast_acquire=True)

    async def configuration(self, place: Place | None = None) -> Configuration:
        """With the providers that were found, if the settings name none. Raises `SettingsError`."""
        place = place or self.place
        async with self._loading:
            now = time.monotonic()
            self._configurations = {
                p: c for p, c in self._configurations.items() if now - c[1] < _SETTINGS_LAST
            }
            config, read_at = self._configurations.get(place) or (_load(place), now)
            self._report(*config.warnings, _withheld(config))
            if not config.settings.providers:
                from veil.settings.detection import detect

                config, choice = await detect(config)
                self._report(choice)
            self._configurations[place] = config, read_at
        return config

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
        if id is None:
            place = place or self.place
            info = SessionInfo(session_id=new_id(), cwd=place.cwd)
        else:
            info = await self.sessions.get(id)
            place = place or self._place_of(info)
        config = await self.configuration(place)
        chosen = config.agent(agent or info.agent, mode or info.mode)
        ledger = Ledger(self.host, replace(info, agent=chosen.name, mode=chosen.mode))
        equipment = Equipment(self.host, config, ledger, self.tools)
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
        place = (await self.tasks.order(task.task_id)).place
        if not Path(place.cwd).is_dir():
            raise UsageError(f"Task {task.task_id} works in {place.cwd}, and there is no such folder here.")
        trust = place.trust or (self.place.trust and self.place.cwd == place.cwd)
        place = replace(place, settings_file=self.place.settings_file or place.settings_file, trust=trust)
        async with self.session(task.session_id, task.agent, task.mode, place) as session:
            if listener is not None:
                session.subscribe(listener)
            return await session.resume(task.task_id, options, asker=asker, answer=answer)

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

    def _place_of(self, info: SessionInfo) -> Place:
        if info.cwd == self.place.cwd:
            return self.place
        if not Path(info.cwd).is_dir():
            self._report(f"The session's folder {info.cwd} is not here, so it goes on in {self.place.cwd}.")
            return self.place
        self._report(f"The session works in its own folder, {info.cwd}.")
        trust = self.place.trust and Path(info.cwd).is_relative_to(self.config.root)
        return replace(self.place, cwd=info.cwd, trust=trust)

    def _report(self, *lines: str) -> None:
        for line in lines:
            if line and line not in self._told:
                self._told.add(line)
                self._tell(line)


def _load(place: Place) -> Configuration:
    settings_file = Path(place.settings_file) if place.settings_file else None
    return load(Path(place.cwd), settings_file=settings_file, trust=place.trust)


def _withheld(config: Configuration) -> str:
    if not config.withheld:
        return ""
    return (
        f"This folder is not trusted, so these do not apply: {'; '.join(config.withheld)}. Run `veil trust`."
    )
