"""A session as a document: Markdown to read, or JSON that `read_export` takes back without loss."""

import base64
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, assert_never

from pydantic import ValidationError

from veil.core.encoding import dumps, parse, too_deep
from veil.core.errors import UsageError
from veil.core.images import media_type
from veil.core.markdown import code, fenced
from veil.core.messages import Image, Message, Notice, Part, Reasoning, Summary, Text, ToolCall, ToolResult
from veil.core.sessions import SessionInfo, SessionRecord

FORMAT, VERSION = "veil-session", 1
MAX_BYTES = 200_000_000
MAX_DEPTH = 200
_LAST_SEQ = 10**9
_LAST_MOMENT = 10**11
_PARTS = {
    "user": (Text, Image),
    "assistant": (Text, Reasoning, ToolCall),
    "tool": (ToolResult,),
    "note": (Summary, Notice),
}


@dataclass(frozen=True, slots=True)
class Export:
    session: SessionInfo
    messages: tuple[Message, ...]


def as_json(record: SessionRecord) -> str:
    session = {name: getattr(record, name) for name in SessionInfo.__dataclass_fields__}
    document = {"format": FORMAT, "version": VERSION, "session": session, "messages": record.messages}
    return dumps(document, indent=2) + "\n"


def read_export(data: bytes, name: str) -> Export:
    """Raises a `UsageError` that starts with `name`."""
    try:
        document = _document(data)
        session = _parsed(SessionInfo, document.get("session"), "session")
        if not isinstance(entries := document.get("messages"), list):
            raise ValueError("has no list of messages.")
        return Export(session, tuple(_message(entry, f"messages[{i}]") for i, entry in enumerate(entries)))
    except ValueError as fault:
        raise UsageError(f"{name}: {fault}") from None


def _document(data: bytes) -> dict[str, Any]:
    remedy = "Make one with `veil sessions export ID --json`."
    nested = ValueError(f"is nested more than {MAX_DEPTH} levels deep.")
    if len(data) > MAX_BYTES:
        raise ValueError(f"is larger than the limit of {MAX_BYTES // 10**6} MB.")
    try:
        document = json.loads(data)
    except ValueError as error:
        raise ValueError(f"is not a whole JSON export ({error}). {remedy}") from None
    except RecursionError:
        raise nested from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"is not a Veil export. {remedy}")
    if document.get("version") != VERSION:
        raise ValueError(f"is not of format version {VERSION}, which this Veil reads. Upgrade Veil.")
    if too_deep(document, MAX_DEPTH):
        raise nested
    return document


def _parsed(kind: Any, data: Any, where: str) -> Any:
    try:
        return parse(kind, data)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        raise ValueError(f"{'.'.join(map(str, (where, *first['loc'])))}: {first['msg'][:200]}.") from None


def _message(entry: Any, where: str) -> Message:
    """What is stored is sent on every later turn, so one bad message would spoil the session for good."""
    message: Message = _parsed(Message, entry, where)
    parts, role = message.parts, message.role
    if not all(isinstance(p, _PARTS[role]) for p in parts) or (role in ("tool", "note") and len(parts) != 1):
        raise ValueError(f"{where}: these parts do not make a {role} message.")
    if not (0 <= message.seq < _LAST_SEQ and 0 <= message.created_at < _LAST_MOMENT):
        raise ValueError(f"{where}: its seq or created_at is out of range.")
    if any(isinstance(part, Summary) and not 0 <= part.through < message.seq for part in parts):
        raise ValueError(f"{where}: a summary can stand in only for earlier messages.")
    images = [*(p for p in parts if isinstance(p, Image)), *(i for r in message.results for i in r.images)]
    if not all(map(_is_image, images)):
        raise ValueError(f"{where}: an image is not a PNG, JPEG, GIF or WebP file in base64.")
    return message


def _is_image(image: Image) -> bool:
    try:
        return media_type(base64.b64decode(image.data, validate=True)) is not None
    except ValueError:
        return False


def as_markdown(record: SessionRecord) -> str:
    """Whatever a user, a model or a tool wrote is fenced, so that none of it becomes a link or HTML."""
    facts = [f"Session {code(record.session_id)}", f"agent {code(record.agent)}", f"in {code(record.cwd)}"]
    blocks = [
        f"# {_plain(record.title) or 'Session'}",
        f"{', '.join(facts)}, started {datetime.fromtimestamp(record.created_at):%Y-%m-%d %H:%M}.",
    ]
    for message in record.messages:
        blocks.append(f"## {message.seq}. {_speaker(message)}")
        blocks += [block for part in message.parts for block in _blocks(part)]
    return ("\n\n".join(blocks) + "\n").encode(errors="backslashreplace").decode()


def _speaker(message: Message) -> str:
    if message.role == "assistant":
        route = "/".join(filter(None, (message.provider, message.model)))
        return f"Assistant {code(route)}".rstrip() + ", cut short" * message.partial
    return "Veil, as the user" if message.automatic else message.role.capitalize()


def _blocks(part: Part) -> Iterator[str]:
    match part:
        case Text():
            yield fenced(part.text, "text")
        case Image():
            yield f"An image ({_plain(part.media_type)}), which the JSON export keeps."
        case Reasoning():
            yield from ("Reasoning:", fenced(part.text, "text"))
        case ToolCall():
            arguments = json.dumps(part.arguments, indent=2, ensure_ascii=False)
            yield f"Calls {code(part.name)} as {code(part.id)}:"
            yield fenced(part.malformed or arguments, "json")
        case ToolResult():
            yield f"{'Error' if part.is_error else 'Result'} of {code(part.call_id)}:"
            yield fenced(part.text, "text")
            yield from [fenced(part.diff, "diff")] if part.diff else ()
            yield from (block for image in part.images for block in _blocks(image))
        case Summary():
            yield from (f"A summary of the messages up to {part.through}:", fenced(part.text, "text"))
        case Notice():
            yield fenced(part.text, "text")
        case _:
            assert_never(part)


def _plain(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&#|~$]", r"\\\g<0>", " ".join(text.split()))
