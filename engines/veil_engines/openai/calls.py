"""Puts tool calls together from their fragments, however a server numbers them."""

import json
import secrets
from dataclasses import dataclass, field

from pydantic_core import from_json

from veil.core.messages import JsonObject, ToolCall
from veil_engines.openai.values import mended, typed


@dataclass(slots=True)
class _Draft:
    index: int | None
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra: JsonObject = field(default_factory=dict)


class Calls:
    def __init__(self) -> None:
        self._drafts: list[_Draft] = []
        self._by_index: dict[int, _Draft] = {}
        self._by_id: dict[str, _Draft] = {}

    def add(self, fragment: JsonObject) -> None:
        function = typed(fragment.get("function"), dict)
        index = None if fragment.get("index") is None else typed(fragment["index"], int)
        id, name = str(fragment.get("id") or ""), typed(function.get("name"), str)
        piece = function.get("arguments")
        if not isinstance(piece, str):
            piece = "" if piece is None else json.dumps(piece)
        draft = self._latest(index, id)
        if draft is None or _begins_another(draft, id, name, piece):
            draft = _Draft(index)
            self._drafts.append(draft)
        if index is not None:
            draft.index, self._by_index[index] = index, draft
        if id and not draft.id:
            draft.id, self._by_id[id] = id, draft
        if name != draft.name:
            draft.name += name
        if piece:
            draft.pieces.append(piece)
        if extra := typed(fragment.get("extra_content"), dict):
            draft.extra = draft.extra | extra

    def finish(self, *, cut_off: bool) -> list[tuple[ToolCall, JsonObject]]:
        """Each call with a unique id, and the vendor data that came with it."""
        calls = []
        ids = {""}
        for draft in self._drafts:
            if not draft.name and not draft.pieces:
                continue
            id = mended(draft.id)
            if id in ids:
                id = secrets.token_hex(5)[:9]  # the one form that every server takes
            ids.add(id)
            text = mended("".join(draft.pieces))
            if cut_off and draft is self._drafts[-1] and not text.strip():
                text = "{"  # its arguments were still to come
            arguments = _object(text) if text.strip() not in ("", "null") else {}
            malformed = text if arguments is None else None
            calls.append(
                (ToolCall(id, mended(draft.name) or "unnamed", arguments or {}, malformed), draft.extra)
            )
        return calls

    def _latest(self, index: int | None, id: str) -> _Draft | None:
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


def _begins_another(draft: _Draft, id: str, name: str, piece: str) -> bool:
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


def _object(text: str) -> JsonObject | None:
    """Only what can be written back as valid JSON: no NaN, no infinity, at most 200 levels."""
    try:
        value = from_json(text)
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return None
    return value if isinstance(value, dict) else None
