"""The sessions that the user had in Claude Code itself, read through the SDK."""

from collections.abc import Iterator
from dataclasses import replace

from veil.core.engine import ForeignSession
from veil.core.errors import NotFound
from veil.core.messages import Message, Reasoning, Text, ToolCall
from veil_engines.claude import blocks


def find() -> list[ForeignSession]:
    """Those of every project, newest first."""
    from claude_agent_sdk import list_sessions

    return [
        ForeignSession(found.session_id, found.summary, found.cwd, found.last_modified / 1000)
        for found in list_sessions()
    ]


def _as_veil(part: Text | Reasoning | ToolCall) -> Text | Reasoning | ToolCall:
    """Veil never offers Claude's own shell, but the user's sessions are full of it."""
    match part:
        case ToolCall(name="Bash", arguments={"command": command}):
            return replace(part, name="bash", arguments={"command": command})
    return part


def _from_user(content: object) -> Iterator[Message]:
    for result in blocks.results(content):
        yield Message("tool", (result,))
    if parts := tuple(blocks.shown(content)):
        yield Message("user", parts)


def read(external_id: str, provider: str) -> list[Message]:
    """The conversation as it last stood, without side branches. Raises `NotFound`."""
    from claude_agent_sdk import get_session_messages

    messages: list[Message] = []
    replies: dict[str, int] = {}
    for entry in get_session_messages(external_id):
        body = entry.message if isinstance(entry.message, dict) else {}
        if entry.type == "user":
            messages += _from_user(body.get("content"))
            continue
        parts = tuple(map(_as_veil, blocks.said(body.get("content"))))
        if not parts or body.get("model") == "<synthetic>":  # the CLI's own error messages
            continue
        # Each block of a reply is an entry, and results may stand between them.
        index = replies.setdefault(str(body.get("id") or entry.uuid), len(messages))
        if index == len(messages):
            messages.append(Message("assistant", parts, provider, body.get("model")))
        else:
            messages[index] = replace(messages[index], parts=messages[index].parts + parts)
    if not messages:
        raise NotFound(f"Claude Code has no session {external_id!r} with messages in it.")
    return messages
