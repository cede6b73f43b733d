"""The tools of one agent in one session: built in, from Python functions, and from MCP servers."""

import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import import_module
from typing import TYPE_CHECKING, Literal

import anyio

from veil.core.asking import PLAN_TOOL
from veil.core.errors import NotFound, SettingsError, UsageError, ungrouped
from veil.core.messages import Message
from veil.core.tools import Output, Tool
from veil.process.children import Children
from veil.settings.agent import Agent
from veil.settings.loading import Configuration
from veil.settings.sections import McpServer
from veil.tools import deferring, python
from veil.tools.builtin import TOOLS
from veil.tools.mcp.prompts import McpPrompt
from veil.tools.processes import Processes
from veil.tools.shell import shell_tools
from veil.tools.skills import skill_tools
from veil.tools.web import web_tools

if TYPE_CHECKING:
    from veil.tools.mcp.connection import McpConnection


ON_REQUEST = ("agent_send", "task_spawn", "task_respond", "task_subscribe", "log_write")
"""Other tools cover these, so they are offered only once something that the model reads names them."""
_NAMED = re.compile(rf"\b({'|'.join(ON_REQUEST)})\b")
_YIELDING = frozenset({"process", "notebook_edit", "history_read", PLAN_TOOL})
"""Release 0.1.0 left these names free, so a user's tool may have them."""
_ESSENTIAL = frozenset(
    {"read_file", "write_file", "edit_file", "glob", "grep", "bash", "history_read", PLAN_TOOL}
)
_GUIDING = ("skill", "agent_", "task_")
"""The tools whose results tell the model what to do next."""


@dataclass(frozen=True, slots=True)
class McpServerStatus:
    name: str
    state: Literal["off", "connected", "failed"]
    tools: tuple[str, ...]
    prompts: tuple[str, ...]
    error: str | None


class Toolbox:
    def __init__(
        self,
        tools: Sequence[Tool],
        patterns: Sequence[str] | None,
        warn: Callable[[str], None],
        processes: Processes | None = None,
    ) -> None:
        self._patterns, self._warn = patterns, warn
        self.processes = processes or Processes()
        self._unnamed = {
            name for name in ON_REQUEST if not _selects([p for p in patterns or () if p != "*"], name)
        }
        self._scanned = 0
        self._guiding_calls: set[str] = set()
        self._local: dict[str, Tool] = {}
        for tool in tools:
            if self._local.setdefault(tool.spec.name, tool) is not tool:
                raise SettingsError(f"Two tools are named {tool.spec.name}. Rename the one that you added.")
        self._servers: dict[str, McpConnection] = {}
        self._bounds: Sequence[Sequence[str]] = ()
        self._finders = deferring.finders(lambda: self._added)
        self._sort()

    def offered(self, messages: Sequence[Message], short: bool = False) -> tuple[Tool, ...]:
        """What the model is told about. The tuple is equal from step to step while nothing changes.

        With `short`, of the built-in tools only the essential ones, unless the agent lists its tools.
        """
        self._scan(messages)
        own = self._own
        if short and (self._patterns is None or "*" in self._patterns):
            own = tuple(tool for tool in own if tool.spec.name in _ESSENTIAL)
        if len(self._added) <= deferring.OFFERED:
            return (*own, *self._added.values())
        active = deferring.active(messages)
        return (*own, *self._finders, *(tool for name, tool in self._added.items() if name in active))

    def mention(self, text: str) -> None:
        """Offer from now on the tools of `ON_REQUEST` that this text names."""
        if named := self._unnamed.intersection(_NAMED.findall(text)):
            self._unnamed -= named
            self._sort()

    def _scan(self, messages: Sequence[Message]) -> None:
        for message in messages[self._scanned if self._scanned <= len(messages) else 0 :]:
            self._guiding_calls.update(call.id for call in message.calls if call.name.startswith(_GUIDING))
            results = (result.text for result in message.results if result.call_id in self._guiding_calls)
            prompt = message.text if message.role == "user" else ""
            self.mention(" ".join([prompt, *results, *(call.name for call in message.calls)]))
        self._scanned = len(messages)

    def get(self, name: str) -> Tool | None:
        """Any tool that the agent has. Deferring only saves context, so a deferred one is found too."""
        return self._by_name.get(name)

    def narrow(self, bounds: Sequence[Sequence[str]]) -> None:
        """Keep only the tools that each of these lists of patterns selects too."""
        if bounds != self._bounds:
            self._bounds = bounds
            self._sort()

    def servers(self) -> tuple[McpServerStatus, ...]:
        return tuple(
            McpServerStatus(name, server.state, tuple(server.tools), tuple(server.prompts), server.error)
            for name, server in self._servers.items()
        )

    def prompts(self) -> tuple[McpPrompt, ...]:
        return tuple(prompt for server in self._servers.values() for prompt in server.prompts.values())

    async def expand_prompt(self, name: str, arguments: str) -> Output:
        """An MCP prompt, filled in with what the user typed after its name. Raises `UsageError`."""
        for server in self._servers.values():
            if name in server.prompts:
                return await server.expand(server.prompts[name], arguments)
        raise UsageError(f"No MCP server has a prompt named {name}.")

    async def switch(self, name: str, on: bool) -> None:
        """For this session. A failure to connect is a warning, and shows in `servers`."""
        server = self.connection(name)
        if not (on and server.state == "connected"):
            await server.switch(on)

    async def reconnect(self, name: str) -> None:
        await self.connection(name).switch(True)

    def connection(self, name: str) -> "McpConnection":
        if name not in self._servers:
            raise NotFound(
                f"There is no MCP server named {name}. This agent has: {', '.join(self._servers) or 'none'}."
            )
        return self._servers[name]

    def _sort(self) -> None:
        tools = dict(self._local)
        for server in self._servers.values():
            for name, tool in server.tools.items():
                if tools.setdefault(name, tool) is not tool:
                    self._warn(f"The MCP server {server.name}'s {name} is left out: the name is taken.")
        for patterns in self._bounds if self._patterns is None else (self._patterns, *self._bounds):
            tools = {
                name: tool for name, tool in tools.items() if _selects(patterns, name) or is_plan_tool(tool)
            }
        self._own = tuple(
            tool
            for name, tool in tools.items()
            if tool.spec.effect != "unknown" and name not in self._unnamed
        )
        self._added = {name: tool for name, tool in tools.items() if tool.spec.effect == "unknown"}
        if len(self._added) > deferring.OFFERED:
            tools |= {tool.spec.name: tool for tool in self._finders}
        self._by_name = tools

    def _check_patterns(self, agent: str) -> None:
        for pattern in self._patterns or ():
            elsewhere = pattern.startswith(("mcp__", "agent_", "task_", "tool_")) or pattern == "skill"
            if not elsewhere and not any(_selects([pattern], name) for name in self._by_name):
                self._warn(f"Agent {agent}: {pattern} in its tools matches none of {', '.join(self._local)}.")


def is_plan_tool(tool: Tool) -> bool:
    """Every agent has it, since it is only a way to ask."""
    return (tool.spec.name, tool.spec.effect) == (PLAN_TOOL, "internal")


def _selects(patterns: Sequence[str], name: str) -> bool:
    """`mcp__server` stands for all the tools of that server, and `process` comes with `bash`."""
    if name == "process" and _selects(patterns, "bash"):
        return True
    return any(
        fnmatchcase(name, pattern) or (pattern.startswith("mcp__") and name.startswith(f"{pattern}__"))
        for pattern in patterns
    )


@asynccontextmanager
async def open_toolbox(
    config: Configuration,
    agent: Agent,
    children: Children,
    extra: Sequence[Tool],
    warn: Callable[[str], None],
) -> AsyncIterator[Toolbox]:
    """Connects the agent's MCP servers, side by side. They and its processes end with the block.

    Raises `SettingsError` if a Python tool cannot be loaded or takes another tool's name.
    """
    functions = [python.load(reference, config.project) for reference in dict.fromkeys(agent.python_tools)]
    processes = Processes()
    built_in = [*TOOLS, *shell_tools(processes), *web_tools(config.settings.web), *skill_tools(config)]
    tools = [*built_in, *extra, *functions]
    taken = _YIELDING.intersection(tool.spec.name for tool in tools if tool.spec.effect == "unknown")
    tools = [tool for tool in tools if tool.spec.name not in taken or tool.spec.effect == "unknown"]
    box = Toolbox(tools, agent.tools, warn, processes)
    box.mention(agent.prompt)
    box._check_patterns(agent.name)
    async with processes.open(), _connected(box, config, agent.mcp_servers, children):
        yield box


def open_servers(
    config: Configuration, servers: Mapping[str, McpServer], children: Children, warn: Callable[[str], None]
) -> AbstractAsyncContextManager[Toolbox]:
    """A toolbox of these MCP servers alone."""
    return _connected(Toolbox((), None, warn), config, servers, children)


@asynccontextmanager
async def _connected(
    box: Toolbox, config: Configuration, servers: Mapping[str, McpServer], children: Children
) -> AsyncIterator[Toolbox]:
    if not servers:
        yield box
        return

    await anyio.to_thread.run_sync(import_module, "veil.tools.mcp.connection")  # it takes a second
    from veil.tools.mcp.connection import McpConnection

    with ungrouped():
        async with anyio.create_task_group() as holders:
            async with anyio.create_task_group() as starting:
                for name, settings in servers.items():
                    box._servers[name] = server = McpConnection(
                        name, settings, config, children, holders, warn=box._warn, changed=box._sort
                    )
                    starting.start_soon(server.switch, settings.enabled)
            yield box
            holders.cancel_scope.cancel()
