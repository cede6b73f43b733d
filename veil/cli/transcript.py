"""Stored messages as numbered text."""

import json
from collections.abc import Iterator, Sequence

from veil.cli import describe
from veil.cli.output import Style, out
from veil.core.messages import Image, Message, Notice, Part, Reasoning, Summary, Text, ToolCall, ToolResult
from veil.core.wording import call_line, one_line, result_line

_Line = tuple[str, Style | None]


def print_transcript(messages: Sequence[Message], cwd: str, full: bool) -> None:
    """Content is indented, so that none of it can pass for a heading."""
    calls: dict[str, ToolCall] = {}
    for message in messages:
        calls |= {call.id: call for call in message.calls}
        if message.role != "tool":
            out()
        out(f"{message.seq:>3} {_speaker(message, calls)}", "dim" if message.role == "tool" else "cyan")
        for part in message.parts:
            for text, style in _texts(part, calls, cwd, full):
                out("    " + text.rstrip("\n").replace("\n", "\n    "), style)


def _speaker(message: Message, calls: dict[str, ToolCall]) -> str:
    match message.role:
        case "assistant":
            name = describe.route(message.provider, message.model) or "assistant"
            return name + ", cut short" * message.partial
        case "tool":
            result = message.results[0]
            name = one_line(calls[result.call_id].name) if result.call_id in calls else "tool"
            return f"{name} {'failed' if result.is_error else 'returned'}"
    return "veil" if message.automatic or message.role == "note" else "user"


def _texts(part: Part, calls: dict[str, ToolCall], cwd: str, full: bool) -> Iterator[_Line]:
    match part:
        case Text():
            yield part.text, None
        case Image():
            yield f"[{part.media_type}]", "dim"
        case Reasoning() if full:
            yield part.text, "dim"
        case ToolCall() if full:
            yield f"→ {part.name} {part.malformed or json.dumps(part.arguments, ensure_ascii=False)}", "bold"
        case ToolCall():
            yield f"→ {call_line(part, cwd)}", "bold"
        case ToolResult():
            call = calls.get(part.call_id) or ToolCall(part.call_id, "tool", {})
            yield part.text if full else result_line(call, part), "dim"
        case Summary():
            yield f"A summary of the messages up to {part.through}:\n{part.text}", "dim"
        case Notice():
            yield part.text, "yellow"
