"""Daemons: agents with a schedule, each tick of which is a fresh task."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta

from anyio.to_thread import run_sync

from veil.core.encoding import parse
from veil.core.errors import NotFound, UsageError, VeilError
from veil.core.messages import JsonObject
from veil.core.sessions import SessionInfo, derived_id
from veil.core.tasks import Place, Task, TaskRequest
from veil.runtime.configurations import Configurations
from veil.runtime.host import Host
from veil.runtime.pool import SessionPool
from veil.runtime.queue import names
from veil.runtime.queue.executor import Executor
from veil.runtime.stored.tasks import StoredTasks
from veil.settings.agent import Agent
from veil.settings.loading import Configuration
from veil.store import sessions

LATEST = timedelta(minutes=1)
"""A tick that no worker has taken by then is dropped."""


class Schedules:
    def __init__(
        self,
        host: Host,
        configurations: Configurations,
        pool: SessionPool,
        tasks: StoredTasks,
        add: Callable[[SessionInfo, TaskRequest, str], Awaitable[Task]],
        put: Callable[[str], Awaitable[None]],
    ) -> None:
        self.daemons: list[Agent] = []
        """Those of this worker's project, as of the last `publish`."""
        self._database, self._configurations, self._pool, self._tasks = (
            host.database,
            configurations,
            pool,
            tasks,
        )
        self._add, self._put = add, put

    async def publish(self, executor: Executor) -> None:
        """Make DBOS's schedules for this project agree with its agents' files."""
        try:
            config = await self._configurations.get(providers=False)
        except UsageError as error:
            return self._configurations.report(f"Schedules are left as they were. {error}")
        self.daemons = list(self._read(config))
        place, prefix = (
            asdict(replace(self._configurations.place, cwd=str(config.root))),
            f"{derived_id(config.root)}:",
        )
        wanted = {
            prefix + agent.name: (agent.schedule, agent.timezone, {"agent": agent.name, "place": place})
            for agent in self.daemons
            if agent.schedule
        }
        return await run_sync(executor.schedule, prefix, names.TICKS, wanted)

    async def tick(self, due: datetime, context: JsonObject) -> None:
        """DBOS runs one tick at a time over all workers, and a tick again if its worker dies."""
        if datetime.now(UTC) - due > LATEST:
            return
        try:
            await self._start(due, context["agent"], parse(Place, context["place"]))
        except VeilError as error:
            self._configurations.report(f"A tick of {context['agent']} is skipped. {error}")

    async def _start(self, due: datetime, name: str, place: Place) -> None:
        info, place, config = await self._pool.locate(None, name, "daemon", place)
        agent = config.agent(name, "daemon")
        if not (agent.schedule and agent.goal):
            return None
        origin = f"schedule:{name}:{config.root}"
        task_id = derived_id(origin, due.timestamp())
        with suppress(NotFound):
            return await self._put((await self._tasks.get(task_id)).task_id)
        for last in await self._database.run(sessions.page, limit=1, origin=origin):
            for task in await self._tasks.list(session_id=last.session_id):
                if task.status in ("queued", "interrupted"):  # another hand-over does no harm
                    return await self._put(task.task_id)
                if task.status == "running":
                    return None
        request = TaskRequest(prompt=config.redactor()(agent.goal), place=place)
        await self._add(replace(info, origin=origin), request, task_id)
        return None

    def _read(self, config: Configuration) -> Iterator[Agent]:
        for name in config.agent_names():
            try:
                agent = config.agent(name, "daemon")
            except UsageError as error:
                self._configurations.report(f"Agent {name} is not scheduled. {error}")
                continue
            if agent.schedule:
                yield agent
