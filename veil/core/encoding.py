"""JSON for the values in `core`, the same in the store and on every front end."""

import json
from functools import cache
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

DAMAGED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What taking apart a JSON file of Veil's own raises, if it no longer holds what Veil wrote."""

T = TypeVar("T")


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _fields(value: Any) -> Any:
    names = getattr(value, "__dataclass_fields__", None)
    return to_jsonable_python(value) if names is None else {name: getattr(value, name) for name in names}


def dumps(value: Any, *, indent: int | None = None) -> str:
    """ASCII-only JSON, which is safe in any terminal and database whatever the text holds."""
    return json.dumps(value, default=_fields, indent=indent, separators=None if indent else (",", ":"))


def parse(kind: type[T], data: Any) -> T:
    """A value from decoded JSON. Raises pydantic's `ValidationError`."""
    value: T = _adapter(cast(Any, kind)).validate_python(data)
    return value


def loads(kind: type[T], text: str) -> T:
    return parse(kind, json.loads(text))


def too_deep(value: Any, levels: int) -> bool:
    """Whether decoded JSON has more than this many levels of objects and arrays."""
    level = [value] if isinstance(value, dict | list) else []
    while level and levels:
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level, levels = [item for item in inner if isinstance(item, dict | list)], levels - 1
    return bool(level)
