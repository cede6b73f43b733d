"""What undo costs a turn that changes files."""

from collections.abc import Iterator

from benchmarks.figures import Row, Setup
from benchmarks.room import open_room

FILES = 20_000


def snapshot(setup: Setup) -> Iterator[Row]:
    """A snapshot of 20,000 files, against git status."""
    with open_room() as room:
        seconds = room.ask("snapshots.py", FILES, setup.rounds)
    for name, measure, against, target in (
        ("same", "nothing changed", "git status", 2),
        ("edited", "3 files changed", "git status", 2),
        ("first", "the project's first", "git add -A", None),
    ):
        veil, other = (1000 * figure for figure in seconds[name])
        yield Row(f"Snapshot of {FILES:,} files: {measure}", "ms", veil, against, other, target)
