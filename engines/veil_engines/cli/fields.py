"""Picking values out of a CLI's JSON by dotted paths, as in `item.text if item.type=answer`."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

_Path = tuple[str, ...]


@lru_cache(maxsize=512)
def _parse(selector: str) -> tuple[_Path, list[tuple[_Path, str]]]:
    path, _, conditions = selector.partition(" if ")
    pairs = (condition.partition("=") for condition in conditions.split(" and ") if condition)
    return tuple(path.split(".")), [(tuple(key.split(".")), value) for key, _, value in pairs]


def _at(value: Any, path: _Path) -> Any:
    for step in path:
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list):
            try:
                value = value[int(step)]
            except (ValueError, IndexError):
                return None
        else:
            return None
    return value


def _equals(value: Any, spelled: str) -> bool:
    if isinstance(value, dict | list):
        return False
    return spelled == (value if isinstance(value, str) else json.dumps(value))


def values(event: Any, selectors: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Each selector that finds something other than null, with what it finds."""
    for selector in selectors:
        path, conditions = _parse(selector)
        value = _at(event, path)
        if value is not None and all(_equals(_at(event, key), wanted) for key, wanted in conditions):
            yield selector, value


def text(event: Any, selectors: Sequence[str]) -> tuple[str, str] | None:
    """The first selector that finds text or a list of text blocks, and that text. An empty one comes last."""
    empty = None
    for selector, value in values(event, selectors):
        if isinstance(value, list):
            pieces = [piece for piece in map(_block, value) if isinstance(piece, str)]
            value = "".join(pieces) if pieces else None
        if value == "":
            empty = empty or (selector, "")
        elif isinstance(value, str):
            return selector, value
    return empty


def _block(item: Any) -> Any:
    if isinstance(item, dict):
        return item.get("text") if item.get("type") in (None, "text", "output_text") else None
    return item


def number(event: Any, selectors: Sequence[str]) -> float | None:
    """The first that could be a count, a price or a wait."""
    found = (value for _, value in values(event, selectors))
    return next((value for value in found if type(value) in (int, float) and 0 <= value < 2**31), None)
