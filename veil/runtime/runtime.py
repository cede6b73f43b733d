"""What every front end holds: the runtime's parts, put together."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import date, timedelta
from typing import Any

from veil.core.batches import batch_of
from veil.core.engine import Finding
from veil.core.errors import NotFound, NoTurn, SessionBusy
from veil.core.events import Listener
from veil.core.messages import Image
from veil.core.sessions import SessionInfo
from veil.core.tasks import Task, TurnOptions
from veil.core.tools import Tool
from veil.core.usage import Spend
from veil.runtime import providers
from veil.runtime.approvals import Approvals
from veil.runtime.batch.batches import Batches
from veil.runtime.configurations import Configurations
from veil.runtime.files import SessionFiles
from veil.runtime.host import Host
from veil.runtime.plans import plan_tool
from veil.runtime.pool import SessionPool
from veil.runtime.providers import ProviderStatus
from veil.runtime.queue.queue import Queue
from veil.runtime.session import Session
from veil.runtime.setups import Setups
from veil.runtime.stored.sessions import StoredSessions
from veil.runtime.stored.tasks import StoredTasks
from veil.runtime.supervisor import Supervisor
from veil.runtime.team.race import Races
from veil.runtime.team.review import review
from veil.runtime.team.team import AgentTeam
from veil.runtime.turn.turn import Ending, RunningTurn
from veil.store import cooldowns, quotas, usage
from veil.tools.agents import agent_tools
from veil.tools.processes import ProcessInfo
from veil.tools.tasks import task_tools


class Runtime:
    """Made by `veil.app.open_runtime`."""

    def __init__(self, host: Host, configurations: Configurations, tools: Sequence[Tool]) -> None:
        self.host, self.events = host, host.events
        self.place, self.config = configurations.place, configurations.initial
        self.configuration, self.report = configurations.get, configurations.report
        self.supervisor = Supervisor(host, self._race)
        self.sessions = StoredSessions(host, self.supervisor, self.config.home)
        self.tasks = StoredTasks(host, self.supervisor)
        self.pool = pool = SessionPool(host, self.supervisor, configurations, self.tasks)
        self.queue = Queue(host, configurations, pool, self.tasks)
        self.batches = Batches(host, pool, self.tasks, self.queue)
        self.approvals = Approvals(host, self.supervisor, self.tasks, self.queue)
        self.files = SessionFiles(host, configurations, pool.worktrees, self.sessions, self.tasks)
        self.races = Races(host, configurations, pool, self.tasks, self.files)
        self.setups = Setups(pool, self.tasks)
        team = AgentTeam(configurations, pool, self.sessions, self.tasks, self.queue)
        pool.tools = *agent_tools(team), *task_tools(team), plan_tool(pool), *tools
        self.open_session, self.session, self.resume = pool.open, pool.session, pool.resume

    async def send(
        self,
        session_id: str,
        prompt: str,
        options: TurnOptions,
        images: Sequence[Image] = (),
        *,
        attended: bool = False,
    ) -> Task:
        """Start a turn that outlives the caller, and return it once it runs. It asks through `approvals`."""
        async with self.pool.warm(session_id, attended=attended) as session:
            handle = session.start(prompt, options, images=images, asker=self.approvals.asker(session.id))
        return await handle.started()

    async def send_or_steer(
        self,
        session_id: str,
        prompt: str,
        options: TurnOptions,
        images: Sequence[Image] = (),
        *,
        attended: bool = False,
    ) -> Task:
        """For a caller that cannot know whether a turn runs. It never leaves an unfinished task behind."""
        with suppress(NoTurn):
            return await self.tasks.steer(session_id, prompt, *images)
        for task in await self.tasks.list(1, session_id=(await self.sessions.get(session_id)).session_id):
            if task.status in ("queued", "waiting"):
                remedy = "Wait until it runs" if task.status == "queued" else "Answer it"
                raise SessionBusy(f"This session's task is {task.status}. {remedy}, or cancel it.")
        return await self.send(session_id, prompt, options, images, attended=attended)

    async def carry_on(self, task_id: str, options: TurnOptions, *, attended: bool = False) -> Task:
        """Resume a task, and do not wait: a chat's as `send` starts one, any other through the queue."""
        task = await self.tasks.get(task_id)
        if task.mode != "chat":
            queued = await self.queue.requeue(task.task_id, options)
            if batch_id := batch_of(await self.sessions.get(task.session_id)):
                await self.batches.write_output(batch_id)
            return queued
        async with self.pool.warm(task.session_id, attended=attended) as session:
            handle = session.resume(task.task_id, options, asker=self.approvals.asker(session.id))
        return await handle.started()

    async def choose(self, session_id: str, **changes: Any) -> SessionInfo:
        """`Session.choose`, for a session that the caller does not hold."""
        id = (await self.sessions.get(session_id)).session_id
        if running := self.pool.running(id):
            await running.choose(**changes)
        else:
            async with self.session(id) as session:
                await session.choose(**changes)
        return await self.sessions.get(id)

    async def processes(self, session_id: str) -> Sequence[ProcessInfo]:
        """A session's background processes. Only the Veil that started them knows of them."""
        id = (await self.sessions.get(session_id)).session_id
        return [each for held in self.pool.open_sessions if held.id == id for each in held.tools.processes()]

    async def stop_process(self, session_id: str, process_id: int) -> None:
        """Returns once it has ended. Raises `NotFound`."""
        id = (await self.sessions.get(session_id)).session_id
        session = next(
            (held for held in self.pool.open_sessions if held.id == id and held.tools.processes()), None
        )
        if session is None:
            raise NotFound("The session has no processes here. They end when Veil closes the session.")
        await session.tools.stop_process(process_id)

    async def review(
        self, session: Session, provider: str | None, options: TurnOptions, listener: Listener | None = None
    ) -> Task:
        """Have another provider read the session's changes to files, and give the session its findings."""
        return await review(self.pool, self.tasks, self.files, session, provider, options, listener)

    async def providers(self) -> list[ProviderStatus]:
        return await providers.statuses(self.host, await self.configuration())

    async def clear_cooldowns(self, provider: str | None = None) -> None:
        """And forget how much of the plan was used. Turns that sleep on either wake, in any process."""
        await self.host.database.run(quotas.clear, provider)
        await self.host.database.run(cooldowns.clear, provider)

    async def doctor(self, names: Sequence[str] = ()) -> dict[str, list[Finding]]:
        config = await self.configuration()
        return await providers.examine(self.host, config, names or list(config.settings.providers))

    async def usage(self, days: int = 30) -> list[Spend]:
        """By day, agent and provider, today included."""
        return await self.host.database.run(usage.report, date.today() - timedelta(days=min(days, 36500) - 1))

    async def close(self) -> None:
        await self.pool.close()
        await self.host.leases.leave()
        self.queue.close()

    async def _race(self, turn: RunningTurn) -> Ending:
        return await self.races.run(turn)
