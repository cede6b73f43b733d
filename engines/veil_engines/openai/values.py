"""Guards for the values in a chunk, which a server may fill with anything."""

from typing import Any, TypeVar

T = TypeVar("T", dict[str, Any], list[Any], str, int)


class Malformed(ValueError):
    """A chunk does not have the shape of one."""


def typed(value: Any, kind: type[T]) -> T:
    """The value, or the empty one of its kind in place of null."""
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise Malformed(f"expected {kind.__name__}, not {type(value).__name__}")
    return value


def mended(text: str) -> str:
    """Join the halves of a character that were escaped in separate chunks, and replace a half left over."""
    return (
        text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    )
