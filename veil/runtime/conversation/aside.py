"""One question to a model with no tools, outside any session: for summaries and side questions."""

from pathlib import Path

from veil.core.engine import Brief
from veil.core.errors import EngineError
from veil.core.history import Reader
from veil.core.messages import ToolCall, ToolResult, user_message
from veil.runtime.conversation.exchange import Exchange
from veil.runtime.host import Host
from veil.runtime.router import Route
from veil.store.usage import Payer


def _refuse(call: ToolCall) -> ToolResult:
    return ToolResult(call.id, "There are no tools here. Answer in words.", is_error=True)


async def ask_aside(
    host: Host, route: Route, cwd: Path, payer: Payer, instructions: str, question: str
) -> str:
    """It runs on an engine of its own, so a warm one's session is untouched. Raises `EngineError`."""
    brief = Brief(system_prompt=instructions, model=route.model, effort=route.effort, ephemeral=True)
    engine = host.engine(route, cwd)
    if not engine.capabilities.toolless:
        raise EngineError("unsupported", f"{route.provider} cannot switch its own tools off.")
    exchange = Exchange(brief, Reader(route.provider, route.model), _refuse)
    replies = await exchange.ask(engine, user_message(question), host.database, payer)
    if not replies or not replies[-1].text.strip():
        raise EngineError("rejected", "The model gave an empty answer.")
    return replies[-1].text
