"""A thread's log on disk: one JSON entry a line, in a file that may continue another."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from veil.core.errors import NotFound
from veil.core.messages import JsonObject
from veil_engines import session_log

Position = str
"""A place in a log, to be stored and given back. Empty is its start."""


def end(log: Path) -> Position:
    """After all that has been written. Codex makes the file only once it has something to keep."""
    try:
        return f"{log.stat().st_size}:{log}"
    except OSError:
        return f"0:{log}"


def file_of(position: Position) -> Path:
    return Path(position.partition(":")[2])


def latest(log: Path) -> Path:
    """The file that the thread is written to now. Taking a turn back starts a new one."""
    thread_id = log.stem.partition("_")[0][-36:]
    return max(_named(log, f"{thread_id}_*"), key=lambda file: file.stem[-36:], default=log)


def header(log: Path) -> JsonObject:
    match next((entry for entry, _ in session_log.entries(log) if entry != {}), None):
        case {"type": "session_meta", "payload": dict(payload)}:
            return payload
    return {}


def entries(log: Path, since: Position = "") -> Iterator[tuple[Any, Position]]:
    """Each entry after `since`, with the position after it. Damaged lines are None, and a blank one is empty.

    If turns before `since` have been taken back, a `thread_rolled_back` event comes first.
    Raises `OSError`, or `NotFound` if an earlier part of the log is gone.
    """
    parts = _parts(log, None)
    known = _parts(file_of(since), int(since.partition(":")[0])) if since else {}
    if any(name not in parts or (parts[name][1] or size) < size for name, (_, size) in known.items() if size):
        yield {"type": "event_msg", "payload": {"type": "thread_rolled_back"}}, since
    for name, (path, stop) in parts.items():
        offset = known[name][1] or 0 if name in known else 0
        for entry, following in session_log.entries(path, offset):
            if stop is not None and offset >= stop:
                break
            offset = following
            yield entry, f"{offset}:{path}"


def _parts(log: Path, stop: int | None) -> dict[str, tuple[Path, int | None]]:
    """By name, oldest first: the files that make up a log, and how many bytes of each belong to it."""
    parts: dict[str, tuple[Path, int | None]] = {}
    while log.name not in parts and stop != 0:
        parts[log.name] = log, stop
        match header(log).get("history_base"):
            case {"thread_id": str(base), "end_byte_offset": int(stop)} if re.fullmatch(r"[\w-]+", base):
                if not (found := _named(log, base)):
                    raise NotFound(f"{log} continues the Codex log {base}, which is gone.")
                log = found[0]
    return dict(reversed(parts.items()))


def _named(log: Path, ending: str) -> list[Path]:
    """Logs lie in sessions/YEAR/MONTH/DAY, or in archived_sessions."""
    home = log.parents[1 if log.parent.name == "archived_sessions" else min(4, len(log.parents) - 1)]
    folders = "sessions/*/*/*", "archived_sessions"
    return [file for folder in folders for file in home.glob(f"{folder}/rollout-*{ending}.jsonl")]
