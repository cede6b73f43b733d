"""history_read, which gives back what a summary or a cleared result has left out of the context."""

import json
import re
from collections.abc import Iterator, Sequence

from pydantic import Field

from veil.core.errors import ToolError
from veil.core.messages import Message
from veil.core.tools import Output, ToolContext
from veil.tools.function import Arguments, tool

_PAGE = 20_000
_AROUND = 100


class Lookup(Arguments):
    message: int | None = Field(None, ge=1, description="The number of the message to read.")
    query: str | None = Field(None, min_length=1, max_length=1000, description="Text to search for.")
    offset: int = Field(0, ge=0)


@tool(Lookup, "internal", parallel=True)
async def history_read(arguments: Lookup, context: ToolContext) -> Output:
    """Read or search what was cleared or summarised out of this conversation, rather than run it again."""
    messages = [message for message in context.messages() if message.role != "note"]
    start = arguments.offset
    if arguments.message is not None:
        found = next((message for message in messages if message.seq == arguments.message), None)
        if found is None:
            raise ToolError(f"There is no message {arguments.message}. Find one with `query`.")
        text = _text(found)
        images = tuple(image for result in found.results for image in result.images if not start)
        return Output(_page(text, start, context), images=images)
    if arguments.query is None:
        raise ToolError("Give `message` to read one, or `query` to search them.")
    matches = "\n".join(_matches(messages, arguments.query))
    return Output(_page(matches, start, context) if matches else "No message holds that text.")


def _page(text: str, start: int, context: ToolContext) -> str:
    end = start + context.room(_PAGE, text[start:])
    more = f"\n[{len(text) - end:,} more characters. Go on with offset={end}.]" if end < len(text) else ""
    return text[start:end] + more or f"[It has only {len(text):,} characters.]"


def _text(message: Message) -> str:
    calls = (f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}" for call in message.calls)
    return "\n".join(filter(None, [message.text, *calls, *(result.text for result in message.results)]))


def _matches(messages: Sequence[Message], query: str) -> Iterator[str]:
    """The first in each message, but for this tool's own calls and results."""
    pattern, own = re.compile(re.escape(query), re.IGNORECASE), set[str]()
    for message in messages:
        if message.calls:
            own = {call.id for call in message.calls if call.name == "history_read"}
        ids = {call.id for call in message.calls} | {result.call_id for result in message.results}
        if ids and ids <= own:
            continue
        if match := pattern.search(text := _text(message)):
            start = max(match.start() - _AROUND, 0)
            near = " ".join(text[start : match.end() + _AROUND].split())
            yield f"message {message.seq} ({message.role}), offset {start}: {near}"
