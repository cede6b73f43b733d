"""How much room a history takes, for when no provider has counted."""

from collections.abc import Sequence

from veil.core.messages import Image, Message, Part, ToolCall, ToolResult

_IMAGE = 1500


def text_tokens(text: str) -> int:
    """Four ASCII characters to a token, two of most other alphabets, and one of Chinese or Japanese."""
    if text.isascii():
        return len(text) // 4
    return len(text.encode("ascii", "ignore")) // 4 + (len(text.encode(errors="replace")) - len(text)) // 2


def width(text: str) -> int:
    """As many ASCII characters as take the same room. Limits on tool results are in this measure."""
    return len(text) if text.isascii() else max(len(text), 4 * text_tokens(text))


def fitting(text: str, room: int) -> int:
    """How many characters from the start of a text have at most this `width`."""
    count = min(len(text), room)
    while (taken := width(text[:count])) > room:
        count = count * room // taken
    return count


def tokens(messages: Sequence[Message]) -> int:
    return sum(4 + sum(map(_part_tokens, message.parts)) for message in messages)


def _part_tokens(part: Part) -> int:
    match part:
        case Image():
            return _IMAGE
        case ToolCall():
            return text_tokens(f"{part.name}{part.arguments}")
        case ToolResult():
            return text_tokens(part.text) + _IMAGE * len(part.images)
        case _:
            return text_tokens(part.text)
