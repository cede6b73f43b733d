"""The files that a call to an MCP server seems to name. A server does not say which arguments are paths."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from veil.core.messages import JsonObject
from veil.gate.paths import Location, locate

_LONGEST = 4096
_PATH_NAME = re.compile(
    r"(path|file|file_?name|dir|directory|directories|folder|source|src|dest|destination|dst|target|cwd)s?$",
    re.IGNORECASE,
)


def named_files(arguments: JsonObject, folders: Sequence[str]) -> Iterator[tuple[Location, bool]]:
    """Each with whether it is surely meant as a path. If not, it is a text that happens to name a file.

    A relative path is tried in each of `folders`.
    """
    pending: list[tuple[str, Any]] = list(arguments.items())
    while pending:
        match pending.pop():
            case _, dict(fields):
                pending += fields.items()
            case key, list(items):
                pending += ((key, item) for item in items)
            case key, str(text) if 0 < len(text) <= _LONGEST and "\0" not in text:
                yield from _locations(text, bool(_PATH_NAME.search(key)), folders)


def _locations(text: str, sure: bool, folders: Sequence[str]) -> Iterator[tuple[Location, bool]]:
    try:
        if text[:5].lower() == "file:":
            text, sure = unquote(urlsplit(text).path), True
        # Node.js drops `..` before it follows a link, and the kernel after.
        paths = {
            spelling
            for folder in folders
            for path in [os.path.join(folder, os.path.expanduser(text))]  # noqa: PTH111, PTH118
            for spelling in (path, os.path.normpath(path))
        }
        found = [locate(path, "/") for path in paths if sure or os.path.lexists(path)]
    except ValueError:  # no file can have that name
        return
    yield from ((location, sure) for location in found)
