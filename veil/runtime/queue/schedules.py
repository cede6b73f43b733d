"""Daemons: agents with a schedule, each tick of which is a fresh task."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from anyio.to_thread import run_sync

from veil.core.encoding import parse
from veil.core.errors import NotFound, UsageError, VeilError
from veil.core.messages import JsonObject
from veil.core.sessions import derived_id
from veil.core.tasks import Order, Place
from veil.runtime.queue import names
from veil.runtime.queue.executor import Executor
from veil.settings.agent import Agent
from veil.settings.loading import Configuration

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime

LATEST = timedelta(minutes=1)
"""A tick that no worker has taken by then is dropped."""


class Schedules:
    def __init__(self, runtime: "Runtime") -> None:
        self.daemons: list[Agent] = []
        """Those of this worker's project, as of the last `publish`."""
        self._runtime = runtime

    async def publish(self, executor: Executor) -> None:
        """Make DBOS's schedules for this project agree with its agents' files."""
        runtime = self._runtime
        try:
            config = await runtime.configuration(providers=False)
        except UsageError as error:
            return runtime.report(f"Schedules are left as they were. {error}")
        self.daemons = list(self._read(config))
        place, prefix = asdict(replace(runtime.place, cwd=str(config.root))), f"{derived_id(config.root)}:"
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
            self._runtime.report(f"A tick of {context['agent']} is skipped. {error}")

    async def _start(self, due: datetime, name: str, place: Place) -> None:
        runtime = self._runtime
        info, place, config = await runtime.locate(None, name, "daemon", place)
        agent = config.agent(name, "daemon")
        if not (agent.schedule and agent.goal):
            return None
        origin = f"schedule:{name}:{config.root}"
        task_id = derived_id(origin, due.timestamp())
        with suppress(NotFound):
            return await runtime.queue.put((await runtime.tasks.get(task_id)).task_id)
        if last := await runtime.sessions.with_origin(origin):
            for task in await runtime.tasks.list(session_id=last.session_id):
                if task.status in ("queued", "interrupted"):  # another hand-over does no harm
                    return await runtime.queue.put(task.task_id)
                if task.status == "running":
                    return None
        order = Order(prompt=config.redactor()(agent.goal), place=place)
        await runtime.tasks.add(replace(info, origin=origin), order, task_id=task_id)
        return await runtime.queue.put(task_id)

    def _read(self, config: Configuration) -> Iterator[Agent]:
        for name in config.agent_names():
            try:
                agent = config.agent(name, "daemon")
            except UsageError as error:
                self._runtime.report(f"Agent {name} is not scheduled. {error}")
                continue
            if agent.schedule:
                yield agent
