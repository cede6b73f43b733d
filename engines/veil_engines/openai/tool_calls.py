"""Puts tool calls together from their fragments, however a server numbers them, and reads near misses."""

import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import from_json

from veil.core.events import Said
from veil.core.messages import JsonObject, Text, ToolCall
from veil.core.tools import ToolSpec

_CALL_IN_TEXT = re.compile(
    r"""(?:```\w*|<\|?\w+\|?>|\[TOOL_CALLS\]|[\s\[])*+  # a fence, or a template's marker
    (?:<function=|\{\s*(?:"type":\s*"function",\s*)?(?:"function":\s*\{\s*)?"(?:name|tool|function)":\s*")
    ([\w-]+)""",
    re.VERBOSE,
)


@dataclass(slots=True)
class _CallDraft:
    index: int | None
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra: JsonObject = field(default_factory=dict)


class CallAssembler:
    def __init__(self) -> None:
        self._drafts: list[_CallDraft] = []
        self._by_index: dict[int, _CallDraft] = {}
        self._by_id: dict[str, _CallDraft] = {}

    def add(self, index: int | None, id: str, name: str, piece: Any, extra: JsonObject) -> None:
        """Take a fragment. `piece` is more of the arguments' text, or the arguments as a value."""
        if not isinstance(piece, str):
            piece = "" if piece is None else json.dumps(piece)
        draft = self._latest(index, id)
        if draft is None or _begins_another(draft, id, name, piece):
            draft = _CallDraft(index)
            self._drafts.append(draft)
        if index is not None:
            draft.index, self._by_index[index] = index, draft
        if id and not draft.id:
            draft.id, self._by_id[id] = id, draft
        if name != draft.name:
            draft.name += name
        if piece:
            draft.pieces.append(piece)
        if extra:
            draft.extra = draft.extra | extra

    def finish(self, *, cut_off: bool) -> list[tuple[ToolCall, JsonObject]]:
        """Each call with a unique id, and the vendor data that came with it.

        A call that came twice under one id counts once. With two ids or none, the model may have meant two.
        """
        calls = []
        ids, known = {""}, set[tuple[str, str, str]]()
        for draft in self._drafts:
            if not draft.name and not draft.pieces:
                continue
            text = mended("".join(draft.pieces))
            if cut_off and draft is self._drafts[-1] and not text.strip():
                text = "{"  # its arguments were still to come
            arguments = _object(text) if text.strip() not in ("", "null") else {}
            malformed = text if arguments is None else None
            id = mended(draft.id)
            whole = id, draft.name, malformed or json.dumps(arguments, sort_keys=True)
            if id and whole in known:
                continue
            known.add(whole)
            if id in ids:
                id = secrets.token_hex(5)[:9]  # the one form that every server takes
            ids.add(id)
            calls.append(
                (ToolCall(id, mended(draft.name) or "unnamed", arguments or {}, malformed), draft.extra)
            )
        return calls

    def _latest(self, index: int | None, id: str) -> _CallDraft | None:
        """The call that a fragment continues, unless its content shows otherwise."""
        known = self._by_id.get(id)
        if known and index in (None, known.index):
            return known
        if index in self._by_index:
            return self._by_index[index]
        last = self._drafts[-1] if self._drafts else None
        if index is None:
            return None if id and last and last.id else last
        return last if last and last.index is None else None


def _begins_another(draft: _CallDraft, id: str, name: str, piece: str) -> bool:
    """Some servers give every call the same index, and others repeat the id and name in every fragment."""
    if not name or not draft.name:
        return False
    if id and draft.id and id != draft.id:
        return True
    if name != draft.name:
        return bool(draft.pieces) or not draft.id  # else it is the rest of a name
    opens = piece.lstrip().startswith("{") if piece else not id
    closed = bool(draft.pieces) and draft.pieces[-1].rstrip().endswith("}")
    return opens and closed and _object("".join(draft.pieces)) is not None


def with_decoded_arguments(call: ToolCall, tools: Sequence[ToolSpec]) -> ToolCall:
    """Models write an array or an object as a JSON string. Decode it where the schema takes no string."""
    schema = next((tool.parameters for tool in tools if tool.name == call.name), {})
    properties = schema.get("properties")
    decoded = {}
    for name, value in call.arguments.items():
        if isinstance(value, str) and isinstance(properties, dict) and value.lstrip()[:1] in ("[", "{"):
            types = _types(properties.get(name), schema)
            wanted = "array" if value.lstrip()[0] == "[" else "object"
            if wanted in types and not types & {"string", "any"} and (inner := _json(value)) is not None:
                decoded[name] = inner
    return replace(call, arguments=call.arguments | decoded) if decoded else call


def _types(node: Any, root: JsonObject, depth: int = 0) -> set[str]:
    """The types that a schema admits, with "any" where it does not say."""
    if not isinstance(node, dict) or depth > 3:
        return {"any"}
    if named := node.get("type"):
        return set(map(str, named if isinstance(named, list) else [named]))
    if isinstance(options := node.get("anyOf") or node.get("oneOf"), list):
        return {kind for option in options for kind in _types(option, root, depth + 1)}
    target: Any = root
    for key in str(node.get("$ref")).removeprefix("#/").split("/"):
        target = target.get(key) if isinstance(target, dict) else None
    return _types(target, root, depth + 1)


def is_call_in_text(said: Said, tools: Sequence[ToolSpec]) -> bool:
    """Whether the reply is a call that the server has left as text. It is never run: it may be an example."""
    last = said.parts[-1] if said.parts else None
    found = _CALL_IN_TEXT.match(last.text) if isinstance(last, Text) else None
    return found is not None and any(tool.name == found[1] for tool in tools)


def mended(text: str) -> str:
    """Join the halves of a character that were escaped in separate chunks, and replace a half left over."""
    return (
        text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    )


def _object(text: str) -> JsonObject | None:
    return value if isinstance(value := _json(text), dict) else None


def _json(text: str) -> Any:
    """Only what can be written back as valid JSON: no NaN, no infinity, at most 200 levels."""
    try:
        value = from_json(text)
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return None
    return value
