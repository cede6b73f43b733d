"""The session's todo list. It is whatever the last successful todo_write said, so it has no storage."""

from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import Field

from veil.core.messages import Message, ToolCall
from veil.core.tools import ToolContext
from veil.tools.function import Arguments, tool


class Todo(Arguments):
    content: str = Field(min_length=1, max_length=1000)
    status: Literal["pending", "in_progress", "completed"] = "pending"


class Todos(Arguments):
    todos: list[Todo] = Field(max_length=200)


def current(messages: Sequence[Message]) -> tuple[Todo, ...]:
    for call in _succeeded(messages):
        if call.name == "todo_write":
            try:
                return tuple(Todos.model_validate(call.arguments).todos)
            except ValueError:  # a hook repaired the call, or the session was imported
                continue
    return ()


def _succeeded(messages: Sequence[Message]) -> Iterator[ToolCall]:
    """Latest first."""
    failed: dict[str, bool] = {}
    for message in reversed(messages):
        failed.update((result.call_id, result.is_error) for result in message.results)
        yield from (call for call in reversed(message.calls) if not failed.pop(call.id, True))


def _checklist(todos: Sequence[Todo]) -> str:
    marks = {"pending": " ", "in_progress": ">", "completed": "x"}
    return "\n".join(f"[{marks[todo.status]}] {todo.content}" for todo in todos) or "The todo list is empty."


@tool(Todos, "internal")
async def todo_write(arguments: Todos, context: ToolContext) -> str:
    """Replace the todo list, which the user sees. Use it for work of several steps, and keep it current."""
    return _checklist(arguments.todos)


@tool(Arguments, "internal", parallel=True)
async def todo_read(arguments: Arguments, context: ToolContext) -> str:
    """Show the todo list."""
    return _checklist(current(context.messages()))
