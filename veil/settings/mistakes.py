"""Saying what is wrong in a file: where, why, and the nearest valid spelling."""

import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from typing import Any

from pydantic_core import ErrorDetails

from veil.core.errors import SettingsError

Location = tuple[str | int, ...]

_SHOWN = 10
_EXPECTED = {
    "tuple_type": 'must be a list, as in ["…"].',
    "dict_type": "must be an object, as in {…}.",
    "model_type": "must be an object, as in {…}.",
    "string_type": "must be text in double quotes.",
    "missing": "is missing.",
}


def nearest(word: str, choices: Iterable[str]) -> str | None:
    folded = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word[:100].lower(), folded, n=1)
    return folded[close[0]] if close else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence with the nearest of the choices or, if none is near, with all of them."""
    choices = list(choices)
    if close := nearest(word, choices):
        return f"Did you mean {close!r}?"
    return f"Choose from: {', '.join(map(_printable, choices))}." if choices else "There are none."


def spell(location: Location) -> str:
    """Such as `hooks.Stop[0].matcher`."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{_printable(part)}" for part in location)
    return "".join(parts).removeprefix(".")


def _printable(text: str) -> str:
    return text if text.isprintable() and text == text.strip() else repr(text)


def explain(error: ErrorDetails) -> Iterator[tuple[Location, str]]:
    """Pydantic's error in a user's words. Free text is never repeated, since it may be a key."""
    location = tuple(part for part in error["loc"] if part != "[key]")
    context: dict[str, Any] = error.get("ctx", {})
    match error["type"]:
        case "unknown_keys":
            for key in context["keys"]:
                yield (*location, key), f"unknown key. {suggest(key, context['known'])}"
        case "unknown_type":
            name = context["name"]
            yield (*location, "type"), f"unknown type {name!r}. {suggest(name, context['known'])}"
        case "literal_error":
            choices = re.findall(r"'([^']*)'", context["expected"])
            yield location, f"{error['input']!r:.60} is not valid. {suggest(str(error['input']), choices)}"
        case "value_error":
            yield location, str(context["error"])
        case kind:
            yield location, _EXPECTED.get(kind) or error["msg"].replace("Input should", "must") + "."


def report(problems: Sequence[str]) -> SettingsError:
    more = [f"…and {len(problems) - _SHOWN} more."] if len(problems) > _SHOWN else []
    return SettingsError("\n".join([*problems[:_SHOWN], *more]))
