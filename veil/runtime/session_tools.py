"""A session's tools, and what they keep between turns: MCP servers, background processes and grants."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from anyio.to_thread import run_sync

from veil.core.holding import Release, hold
from veil.core.messages import Notice
from veil.core.tools import Tool
from veil.runtime.conversation.log import Log
from veil.runtime.turn.commands import Command, listing
from veil.runtime.turn.harness import Belongings
from veil.settings.agent import Agent
from veil.settings.loading import Configuration
from veil.settings.sections import McpServer
from veil.tools.processes import Processes, ProcessInfo
from veil.tools.toolbox import open_toolbox


class SessionTools:
    """Nothing is started until `open`. `on_close` is given what ends it all again."""

    def __init__(
        self,
        log: Log,
        given: Sequence[Tool],
        caution: Callable[[str], None],
        on_close: Callable[[Release], object],
    ) -> None:
        self._log, self._given, self._caution, self._on_close = log, given, caution, on_close
        self._servers: Mapping[str, McpServer] = {}
        self._open: Belongings | None = None

    def add_servers(self, servers: Mapping[str, McpServer]) -> None:
        """Give the agent more MCP servers, before its first turn. Of two with one name, its own is used."""
        self._servers = {**self._servers, **servers}

    async def open(self, config: Configuration, agent: Agent) -> Belongings:
        """Connects the agent's MCP servers, the first time."""
        if self._open is None:
            log, redact = self._log, config.redactor()
            agent = replace(agent, mcp_servers={**self._servers, **agent.mcp_servers})
            opened = open_toolbox(config, agent, log.host.children, self._given, log.warn)
            toolbox, release = await hold(log.host.group, opened)
            self._on_close(release)
            toolbox.processes.on_exit = lambda text: log.publish(Notice("status", redact(text)))
            # A program that hands over a tool has approved it.
            grants = {tool.spec.name for tool in self._given if tool.spec.effect != "internal"}
            self._open = Belongings(toolbox, grants, self._caution)
        return self._open

    def forget(self) -> None:
        """For when the session begins to close. A later `open` starts afresh."""
        self._open = None

    @property
    def grants(self) -> frozenset[str]:
        """What the user has allowed for this session."""
        return frozenset(self._open.grants if self._open else ())

    async def commands(self, config: Configuration, agent: Agent) -> list[Command]:
        return await run_sync(listing, config, agent, self._open.toolbox.prompts() if self._open else ())

    def processes(self) -> Sequence[ProcessInfo]:
        """Those that the agent has started in the background, oldest first, with some that have ended."""
        return self._open.toolbox.processes.list() if self._open else ()

    async def stop_process(self, id: int) -> None:
        """Returns once it has ended. The model is told. Raises `NotFound`."""
        await (self._open.toolbox.processes if self._open else Processes()).stop(id)
