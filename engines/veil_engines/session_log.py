"""The lines of a CLI's session log: one JSON object each, in a file that may still be written."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from veil.core.encoding import too_deep
from veil.core.messages import JsonObject

MAX_LINE = 64 << 20
MAX_DEPTH = 200
LEFT_OUT = f"is left out: it is damaged, over {MAX_LINE >> 20} MiB a line or over {MAX_DEPTH} levels deep."


def entries(
    path: Path, offset: int = 0, *, unwanted: tuple[bytes, ...] = ()
) -> Iterator[tuple[JsonObject | None, int]]:
    """Each entry with the offset after it. Raises `OSError`.

    A run of lines that cannot be read is one None. A line that is blank, or starts with one of `unwanted`,
    is an empty entry. A last line with no end counts if it is a whole object, which no part of one is.
    """
    damaged_to = None
    with path.open("rb") as file:
        file.seek(offset)
        while line := file.readline(MAX_LINE + 1):
            if len(line) > MAX_LINE and not line.endswith(b"\n"):
                entry = None
                _pass_line(file)
            elif line.endswith(b"\n"):
                entry = {} if line.isspace() or line.startswith(unwanted) else _decode(line)
            elif (entry := _decode(line)) is None:
                break
            if entry is None:
                damaged_to = file.tell()
                continue
            if damaged_to is not None:
                yield None, damaged_to
                damaged_to = None
            yield entry, file.tell()
    if damaged_to is not None:
        yield None, damaged_to


def _pass_line(file: BinaryIO) -> None:
    while (piece := file.readline(1 << 20)) and not piece.endswith(b"\n"):
        pass


def _decode(line: bytes) -> JsonObject | None:
    with suppress(ValueError, RecursionError):
        entry = json.loads(line)
        may_be_deep = line.count(b"{") + line.count(b"[") > MAX_DEPTH
        if isinstance(entry, dict) and not (may_be_deep and too_deep(entry, MAX_DEPTH)):
            return entry
    return None
