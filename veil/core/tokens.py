"""How much room a history takes, and where it can be cut."""

from collections.abc import Sequence
from itertools import accumulate

from veil.core.messages import Image, Message, Part, ToolCall, ToolResult

CHARACTERS_PER_TOKEN = 4
_IMAGE = 1500 * CHARACTERS_PER_TOKEN


def _characters(part: Part) -> int:
    match part:
        case Image():
            return _IMAGE
        case ToolCall():
            return len(part.name) + len(str(part.arguments))
        case ToolResult():
            return len(part.text) + _IMAGE * len(part.images)
        case _:
            return len(part.text)


def tokens(messages: Sequence[Message]) -> int:
    """An estimate, for when no provider has counted."""
    return sum(4 + sum(map(_characters, message.parts)) // CHARACTERS_PER_TOKEN for message in messages)


def oldest(view: Sequence[Message], at_least: float) -> Sequence[Message]:
    """The shortest start of a view with this many tokens that parts no call from its result."""
    sizes = accumulate(tokens([message]) for message in view)
    newest = accumulate((message.seq for message in view), max)
    for count, (size, seq, following) in enumerate(zip(sizes, newest, view[1:], strict=False), 1):
        if size >= at_least and following.role != "tool" and following.seq > seq:
            return view[:count]
    return view
