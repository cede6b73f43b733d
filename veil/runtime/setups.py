"""What a turn would run with, for front ends that show it without opening the session."""

from dataclasses import asdict, dataclass, replace

from anyio.to_thread import run_sync

from veil.core.tasks import AgentMode, Choices, PermissionMode, TurnOptions, narrowest
from veil.runtime import routing
from veil.runtime.pool import SessionPool
from veil.runtime.stored.tasks import StoredTasks
from veil.runtime.turn.commands import Command, listing
from veil.settings.agent import Agent
from veil.settings.loading import Configuration


@dataclass(frozen=True, slots=True)
class TurnSetup:
    task_id: str
    permission_mode: PermissionMode
    chain: list[str]


@dataclass(frozen=True, slots=True)
class SessionSetup:
    permission_mode: PermissionMode
    """That of the next turn, if a person starts it."""
    chain: list[str]
    """That turn's providers, in order."""
    providers: list[str]
    """All that there are."""
    choices: Choices
    """Less a provider that is no longer in the settings."""
    turn: TurnSetup | None
    """The latest turn, unless that is completed. Options of its own may set it apart."""


class Setups:
    def __init__(self, pool: SessionPool, tasks: StoredTasks) -> None:
        self._pool, self._tasks = pool, tasks

    async def get(self, session_id: str | None, agent: str | None, mode: AgentMode) -> SessionSetup:
        """Of a stored session, or else of a new one. Raises what would keep a turn from starting."""
        info, _, config = await self._pool.locate(session_id, agent, mode)
        config = replace(config, attended=mode == "chat")
        chosen, choices = config.agent(info.agent, info.mode), routing.usable(config, info.choices)
        options, turn = TurnOptions(**asdict(choices)), None
        if info.task_id and (task := await self._tasks.get(info.task_id)).status != "completed":
            own = options.overridden(
                routing.usable(config, (await self._tasks.request(task.task_id)).options)
            )
            held, chain = await run_sync(_resolve, config, config.agent(task.agent, task.mode), own)
            running = self._pool.running(info.session_id)
            held = running.mode() if running else narrowest(held, choices.permission_mode or held)
            turn = TurnSetup(task.task_id, held, chain)
        held, chain = await run_sync(_resolve, config, chosen, options)
        return SessionSetup(held, chain, list(config.settings.providers), choices, turn)

    async def commands(self, session_id: str | None, agent: str | None, mode: AgentMode) -> list[Command]:
        """MCP servers' prompts are among them only while the session is open."""
        info, _, config = await self._pool.locate(session_id, agent, mode)
        if opened := next((each for each in self._pool.open_sessions if each.id == info.session_id), None):
            return await opened.commands()
        config = replace(config, attended=mode == "chat")
        return await run_sync(listing, config, config.agent(info.agent, info.mode), ())


def _resolve(config: Configuration, agent: Agent, options: TurnOptions) -> tuple[PermissionMode, list[str]]:
    routes = routing.chain(config, agent, options)
    names = dict.fromkeys(route.provider for route in routes)
    return routing.permission_mode(agent, options, routes[0]), list(names)
