"""The tools of one agent in one session."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from veil.core.messages import Message
from veil.core.tools import Tool
from veil.process.children import Children
from veil.settings.agent import Agent
from veil.tools.builtin import TOOLS

if TYPE_CHECKING:
    from veil.settings.loading import Configuration


class Toolbox:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {tool.spec.name: tool for tool in tools}

    def offered(self, messages: Sequence[Message]) -> tuple[Tool, ...]:
        return tuple(self._tools.values())

    def get(self, name: str) -> Tool | None:
        return self._tools.get(name)


@asynccontextmanager
async def open_toolbox(
    config: "Configuration",
    agent: Agent,
    children: Children,
    extra: Sequence[Tool],
    warn: Callable[[str], None],
) -> AsyncIterator[Toolbox]:
    patterns = ("*",) if agent.tools is None else agent.tools
    yield Toolbox(
        [tool for tool in (*TOOLS, *extra) if any(fnmatchcase(tool.spec.name, p) for p in patterns)]
    )
