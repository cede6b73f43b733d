"""Reads a tool's state back from the session, so that it follows resumes, forks and rewinds."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from veil.core.messages import Message, ToolCall, ToolResult

A = TypeVar("A", bound=BaseModel)


def successful_calls(messages: Sequence[Message], name: str, model: type[A]) -> Iterator[A]:
    """The arguments of the calls to this tool that worked, latest first."""
    failed: dict[str, bool] = {}
    for message in reversed(messages):
        for part in reversed(message.parts):
            if isinstance(part, ToolResult):
                failed[part.call_id] = part.is_error
            elif isinstance(part, ToolCall) and not failed.pop(part.id, True) and part.name == name:
                try:
                    yield model.model_validate(part.arguments)
                except ValidationError:  # a hook repaired the call, or the session was imported
                    continue
