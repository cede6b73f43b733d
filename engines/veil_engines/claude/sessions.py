"""The sessions that the user had in Claude Code itself, read through the SDK."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from veil.core.engine import ForeignSession
from veil.core.errors import NotFound
from veil.core.messages import JsonObject, Message
from veil_engines.claude import blocks
from veil_engines.claude.toolset import Toolset


def find() -> list[ForeignSession]:
    """Those of every project, newest first."""
    from claude_agent_sdk import list_sessions

    return [
        ForeignSession(found.session_id, found.summary, found.cwd, found.last_modified / 1000)
        for found in list_sessions()
    ]


def _from_user(content: object) -> Iterator[Message]:
    for result in blocks.results(content):
        yield Message("tool", (result,))
    if parts := tuple(blocks.shown(content)):
        yield Message("user", parts)


def as_messages(entries: Iterable[JsonObject], provider: str, tools: Toolset) -> list[Message]:
    messages: list[Message] = []
    replies: dict[str, int] = {}
    for entry in entries:
        body = entry["message"] if isinstance(entry.get("message"), dict) else {}
        if entry.get("type") == "user":
            messages += _from_user(body.get("content"))
            continue
        parts = tuple(blocks.said(body.get("content"), tools))
        if not parts or body.get("model") == "<synthetic>":  # the CLI's own error messages
            continue
        # Each block of a reply is an entry, and results may stand between them.
        index = replies.setdefault(str(body.get("id") or entry.get("uuid")), len(messages))
        if index == len(messages):
            messages.append(Message("assistant", parts, provider, body.get("model")))
        else:
            messages[index] = replace(messages[index], parts=messages[index].parts + parts)
    return messages


def read(external_id: str, provider: str) -> list[Message]:
    """The conversation as it last stood, without side branches. Raises `NotFound`."""
    from claude_agent_sdk import get_session_messages

    entries = (vars(entry) for entry in get_session_messages(external_id))
    if not (messages := as_messages(entries, provider, Toolset.bare())):
        raise NotFound(f"Claude Code has no session {external_id!r} with messages in it.")
    return messages
