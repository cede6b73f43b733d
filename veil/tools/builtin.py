"""The tools that need no settings and keep no state, and the smallest of them: ask, wait and log."""

import os
from datetime import UTC, datetime
from typing import Annotated, Literal

import anyio
from pydantic import Field

from veil.core import encoding
from veil.core.asking import Question
from veil.core.errors import ToolError
from veil.core.tools import Tool, ToolContext
from veil.tools import history, memory, reading, search, todos, writing
from veil.tools.disk import explained
from veil.tools.function import Arguments, tool


class Asking(Arguments):
    question: str = Field(min_length=1, max_length=10_000)
    options: list[Annotated[str, Field(max_length=1000)]] = Field([], max_length=20)


class SleepArguments(Arguments):
    seconds: float = Field(ge=0, le=3600)


class LogArguments(Arguments):
    message: str = Field(min_length=1, max_length=10_000)
    level: Literal["debug", "info", "warning", "error"] = "info"


@tool(Asking, "internal")
async def ask_user(arguments: Asking, context: ToolContext) -> str:
    """Ask the user something that you cannot find out or decide yourself. Options are suggested answers."""
    if context.asker is None:
        raise ToolError("Nobody is there to answer. Use your best judgement, and say what you assumed.")
    answer = await context.asker.ask(Question(context.call_id, arguments.question, tuple(arguments.options)))
    return answer if answer.strip() else "The user gave no answer."


@tool(SleepArguments, "internal")
async def sleep(arguments: SleepArguments, context: ToolContext) -> str:
    """Wait before you check on something again. To wait for a background command, use process."""
    await anyio.sleep(arguments.seconds)
    return f"Waited {arguments.seconds:g} seconds."


@tool(LogArguments, "internal")
async def log_write(arguments: LogArguments, context: ToolContext) -> str:
    """Add an entry to your log, for people who follow an unattended run."""
    path = context.home / "logs" / f"{context.agent}.jsonl"
    now = datetime.now(UTC).isoformat(timespec="seconds")
    line = encoding.dumps({"time": now, "session_id": context.session_id, **arguments.model_dump()})
    with explained(str(path)):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # One unbuffered append, so that the lines of several writers never mix.
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab", 0) as file:
            file.write(f"{line}\n".encode())
    return f"Logged to {path}."


TOOLS: tuple[Tool, ...] = (
    reading.read_file,
    writing.write_file,
    writing.edit_file,
    writing.notebook_edit,
    writing.delete_file,
    search.list_dir,
    search.glob,
    search.grep,
    todos.todo_write,
    todos.todo_read,
    memory.memory_write,
    memory.memory_read,
    memory.memory_search,
    ask_user,
    sleep,
    log_write,
    history.history_read,
)
