"""Veil's messages in Claude Code's transcript format, as of version 2.1.358."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from veil.core.messages import Image, JsonObject, Message, Text, ToolCall, ToolResult
from veil_engines.claude.toolset import Toolset

# Bookkeeping that no request depends on. The first two repeat each prompt in full.
_UNKEPT = ("queue-operation", "last-prompt", "cost-state")


def _call_id(given: str) -> str:
    """The CLI passes any id on, and the API takes only these characters."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", given):
        return given
    return "toolu_" + hashlib.sha256(given.encode(errors="surrogatepass")).hexdigest()[:24]


def _image(image: Image) -> JsonObject:
    return {"type": "image", "source": {"type": "base64", "media_type": image.media_type, "data": image.data}}


def _text(text: str) -> list[JsonObject]:
    """The API refuses a block of white space."""
    return [{"type": "text", "text": text}] if text.strip() else []


def _result(result: ToolResult) -> list[JsonObject]:
    block = {"type": "tool_result", "tool_use_id": _call_id(result.call_id)}
    text, images = _text(result.text), [_image(image) for image in result.images]
    if result.is_error:  # which may hold only text, and must hold some
        return [{**block, "is_error": True, "content": text or _text("(no output)")}, *images]
    return [{**block, "content": text + images}]


def content(message: Message, tools: Toolset) -> list[JsonObject]:
    """A message's content blocks. Reasoning goes back only with the signature that Claude gave it."""
    blocks: list[JsonObject] = []
    for part in message.parts:
        match part:
            case Text():
                blocks += _text(part.text)
            case Image():
                blocks.append(_image(part))
            case ToolCall():
                name, given = tools.shown(part)
                blocks.append({"type": "tool_use", "id": _call_id(part.id), "name": name, "input": given})
            case ToolResult():
                blocks += _result(part)
    if message.role == "user":
        return blocks or _text("(no content)")
    return [*(message.opaque or {}).get("thinking", ()), *blocks] if blocks else []


def tip(entries: Sequence[JsonObject]) -> str | None:
    """The id of the entry that the conversation goes on from."""
    chained = (entry for entry in reversed(entries) if "parentUuid" in entry and not entry.get("isSidechain"))
    return next((entry.get("uuid") for entry in chained), None)


def whole(entries: Sequence[JsonObject]) -> bool:
    """Whether every entry's parent is there. Across a gap, the CLI would silently lose what came before."""
    known = {None, *(entry.get("uuid") for entry in entries)}
    return all(entry.get("parentUuid") in known for entry in entries)


def content_of(entry: JsonObject) -> object:
    return message.get("content") if isinstance(message := entry.get("message"), dict) else None


def call_ids(entries: Iterable[JsonObject]) -> set[str]:
    contents = (content for entry in entries if isinstance(content := content_of(entry), list))
    return {block["id"] for content in contents for block in content if block.get("type") == "tool_use"}


def compose(messages: Iterable[Message], tools: Toolset, parent: str | None) -> list[JsonObject]:
    """The entries that add `messages` to a transcript after the entry `parent`."""
    entries: list[JsonObject] = []
    now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    for message in messages:
        if not (blocks := content(message, tools)):
            continue
        if message.role != "assistant" and entries and entries[-1]["type"] == "user":
            # The CLI would merge the two itself, and add a line break to the first.
            entries[-1]["message"]["content"] += blocks
            continue
        own = uuid.uuid4()
        body: JsonObject = {"role": "user", "content": blocks}
        if message.role == "assistant":
            # The CLI merges replies that share an id, and drops the thinking of one that names no model.
            body |= {"role": "assistant", "id": f"msg_{own.hex}"}
            if message.opaque and "thinking" in message.opaque:
                body["model"] = message.opaque.get("model")
        entries.append(
            {"type": body["role"], "uuid": str(own), "parentUuid": parent, "timestamp": now, "message": body}
        )
        parent = str(own)
    return entries


def state_size(entries: Sequence[JsonObject], tokens: int) -> None:
    """Put the size of the context on the last reply among composed entries, where the CLI looks for it.

    With no figure, 2.1.358 allows for twice its own estimate, and compacts what fills half of the window.
    """
    if reply := next((entry for entry in reversed(entries) if entry["type"] == "assistant"), None):
        reply["message"]["usage"] = {"input_tokens": tokens, "output_tokens": 0}


def kept(entries: Iterable[JsonObject]) -> list[JsonObject]:
    """The CLI's entries for the journal. `toolUseResult` holds whole files, which the gate has not seen."""
    return [
        {key: value for key, value in entry.items() if key != "toolUseResult"}
        for entry in entries
        if entry.get("type") not in _UNKEPT
    ]


def resume(folder: Path, session_id: str, entries: Sequence[JsonObject]) -> list[str]:
    """Write a transcript, and give the flags that start the CLI on it.

    The CLI then appends to that file and keeps no copy among the user's sessions. The SDK's own way in,
    `session_store`, would copy the user's login to a temporary folder.
    """
    path = folder / f"{session_id}.jsonl"
    with path.open("w", encoding="ascii") as file:
        for entry in entries:
            file.write(json.dumps(entry | {"sessionId": session_id}, separators=(",", ":")) + "\n")
    # Without the second flag, the CLI answers a trailing user entry with "No response requested."
    return [f"--resume={path}", f"--resume-session-at={tip(entries)}"]
