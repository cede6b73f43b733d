"""Messages as quoted text, for a model that cannot take them as turns."""

import json
from collections.abc import Iterator, Sequence

from veil.core.messages import Image, Message, Text, ToolCall, ToolResult


def quote(messages: Sequence[Message]) -> str:
    """Every line of content starts with `> `, so nothing in a message can pass for a heading."""
    return "\n\n".join(
        "\n".join([f"[{heading}]", *(f"> {line}" for line in text.splitlines())])
        for message in messages
        for heading, text in _entries(message)
    )


def _entries(message: Message) -> Iterator[tuple[str, str]]:
    for part in message.parts:
        match part:
            case Text():
                yield message.role, part.text
            case Image():
                yield f"{message.role}: an image", ""
            case ToolCall():
                call = {"id": part.id, "name": part.name, "arguments": part.arguments}
                yield "tool call", json.dumps(call, ensure_ascii=False)
            case ToolResult():
                outcome = "error" if part.is_error else "result"
                yield f"tool {outcome} of {json.dumps(part.call_id)}", part.text
