"""The user's own commands: the check that says when a task is done, and a worktree's set-up."""

from veil.core.errors import ToolError
from veil.core.tools import ToolContext
from veil.tools.shell import run_once

MAX_SECONDS = 1800


async def run_command(command: str, context: ToolContext) -> str | None:
    """None if it succeeds, else the two ends of its output and how it ended."""
    try:
        output = await run_once(command, MAX_SECONDS, context)
    except ToolError as error:
        return str(error)
    return output.text if output.is_error else None
