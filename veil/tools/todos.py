"""The session's todo list. It is whatever the last successful todo_write said, so it has no storage."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from veil.core.messages import Message
from veil.core.tools import ToolContext
from veil.tools.function import Arguments, successful_calls, tool


class Todo(Arguments):
    content: str = Field(min_length=1, max_length=1000)
    status: Literal["pending", "in_progress", "completed"] = "pending"


class Todos(Arguments):
    todos: list[Todo] = Field(max_length=200)


def current(messages: Sequence[Message]) -> tuple[Todo, ...]:
    latest = next(successful_calls(messages, "todo_write", Todos), None)
    return tuple(latest.todos) if latest else ()


def checklist(todos: Sequence[Todo]) -> str:
    marks = {"pending": " ", "in_progress": ">", "completed": "x"}
    return "\n".join(f"[{marks[todo.status]}] {todo.content}" for todo in todos) or "The todo list is empty."


@tool(Todos, "internal")
async def todo_write(arguments: Todos, context: ToolContext) -> str:
    """Replace the todo list, which the user sees. Use it for work of several steps, and keep it current."""
    return checklist(arguments.todos)


@tool(Arguments, "internal", parallel=True)
async def todo_read(arguments: Arguments, context: ToolContext) -> str:
    """Show the todo list."""
    return checklist(current(context.messages()))
