"""tool_search and tool_activate, which keep hundreds of added tools out of the context until needed."""

import re
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from itertools import islice
from math import log

from pydantic import Field

from veil.core.errors import ToolError
from veil.core.messages import Message
from veil.core.tools import Tool, ToolContext
from veil.tools.function import Arguments, successful_calls, tool

OFFERED = 40
"""With more added tools than this they are deferred, and this many can be active."""
HITS = 15


class ToolQuery(Arguments):
    query: str = Field(max_length=1000, description="A few keywords.")


class Names(Arguments):
    names: list[str] = Field(min_length=1, max_length=OFFERED)


def active(messages: Sequence[Message]) -> set[str]:
    """The names that were activated last."""
    names = (name for call in successful_calls(messages, "tool_activate", Names) for name in call.names)
    return set(islice(dict.fromkeys(names), OFFERED))


def finders(catalogue: Callable[[], Mapping[str, Tool]]) -> tuple[Tool, ...]:
    @tool(ToolQuery, "internal", parallel=True)
    async def tool_search(arguments: ToolQuery, context: ToolContext) -> str:
        """You have many more tools than are listed, from the user's own code and services. Search them."""
        tools = catalogue()
        found = _ranked(arguments.query, tools)
        if not found:
            sample = ", ".join(list(tools)[:: max(1, len(tools) // HITS)])
            return f"None of the {len(tools)} tools matches. Some of them are: {sample}"
        lines = [f"{name}: {' '.join(tools[name].spec.description.split())[:300]}" for name in found[:HITS]]
        return "\n".join([*lines, f"[{len(lines)} of {len(found)} matches. Pass names to tool_activate.]"])

    @tool(Names, "internal")
    async def tool_activate(arguments: Names, context: ToolContext) -> str:
        """Add tools that tool_search found to your list. You can call them from your next step."""
        for name in arguments.names:
            if name not in catalogue():
                hint = "".join(
                    f" Did you mean {near}?" for near in get_close_matches(name[:100], catalogue(), 1)
                )
                raise ToolError(f"There is no tool named {name[:100]}, so none was activated.{hint}")
        return f"Activated {', '.join(arguments.names)}."

    return tool_search, tool_activate


def _ranked(query: str, tools: Mapping[str, Tool]) -> list[str]:
    """Best first. A rare word counts for more than a common one, and a name for more than a description."""
    texts = {name: f"{name} {each.spec.description}".casefold() for name, each in tools.items()}
    scores: dict[str, float] = {}
    for word in dict.fromkeys(re.findall(r"[^\W_]+", query.casefold())):
        having = [name for name, text in texts.items() if word in text]
        for name in having:
            weight = 3 if word in name.casefold() else 1
            scores[name] = scores.get(name, 0) + weight * log(1 + len(tools) / len(having))
    return sorted(scores, key=lambda name: (-scores[name], len(name), name))
