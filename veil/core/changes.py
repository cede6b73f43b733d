"""What a turn did to files, as front ends show it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from veil.core.errors import VeilError


@dataclass(frozen=True, slots=True, kw_only=True)
class FileChange:
    path: str
    """From the top of the repository, or of the project if it is in none."""
    status: Literal["added", "modified", "deleted"]
    added: int = 0
    """Lines."""
    removed: int = 0
    diff: str = ""
    """Unified, with keys redacted. For a binary file, or one that a rule hides, it only says so."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Changes:
    task_id: str | None = None
    """The turn that they belong to. None if there are none, or if they span several."""
    files: tuple[FileChange, ...] = ()
    warnings: tuple[str, ...] = ()
    """What an undo cannot take back, as sentences."""

    @property
    def diff(self) -> str:
        return "".join(file.diff for file in self.files)


class Conflict(VeilError):
    """Files have changed since in a way that cannot be merged, so nothing was written."""

    def __init__(self, message: str, paths: Sequence[str]) -> None:
        super().__init__(message)
        self.paths = tuple(paths)


def some(paths: Sequence[str], most: int = 10) -> str:
    """The first few, and how many more there are."""
    more = f" and {len(paths) - most:,} more" if len(paths) > most else ""
    return ", ".join(map(readable, paths[:most])) + more


def readable(path: str) -> str:
    """A file's name may hold line breaks, and bytes that are no UTF-8."""
    return path if path.isprintable() else repr(path.encode(errors="surrogateescape"))[1:]
