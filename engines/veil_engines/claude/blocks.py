"""Anthropic's content blocks as Veil's parts. A block of an unknown shape gives nothing."""

from collections.abc import Iterator

from veil.core.messages import Image, Reasoning, Text, ToolCall, ToolResult
from veil_engines.claude.toolset import Toolset


def _blocks(content: object) -> list[object]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content if isinstance(content, list) else []


def said(content: object, tools: Toolset) -> Iterator[Text | Reasoning | ToolCall]:
    for block in _blocks(content):
        match block:
            case {"type": "text", "text": str(text)} if text:
                yield Text(text)
            case {"type": "thinking", "thinking": str(text)} if text:
                yield Reasoning(text)
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(given)}:
                yield from tools.stored(call_id, name, given)


def shown(content: object) -> Iterator[Text | Image]:
    for block in _blocks(content):
        match block:
            case {"type": "text", "text": str(text)} if text:
                yield Text(text)
            case {"type": "image", "source": {"media_type": str(media_type), "data": str(data)}}:
                yield Image(media_type, data)


def results(content: object) -> Iterator[ToolResult]:
    for block in _blocks(content):
        match block:
            case {"type": "tool_result", "tool_use_id": str(call_id), **rest}:
                parts = list(shown(rest.get("content")))
                yield ToolResult(
                    call_id,
                    "\n".join(part.text for part in parts if isinstance(part, Text)),
                    is_error=rest.get("is_error") is True,
                    images=tuple(part for part in parts if isinstance(part, Image)),
                )
