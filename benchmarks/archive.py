"""Whether stored sessions stay quick to reach as the database grows."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks import clients
from benchmarks.figures import Row, Setup, interleaved
from benchmarks.room import open_room


def sessions(setup: Setup) -> Iterator[Row]:
    """Listing, searching and opening sessions, with 1,000,000 stored messages against 100,000."""
    with ExitStack() as stack:
        rooms = {size: stack.enter_context(open_room()) for size in ("100000", "1000000")}
        for size, room in rooms.items():
            clients.configure_veil(room, "http://127.0.0.1/never-asked")
            room.ask("stored_sessions.py", "fill", size)
        probes = {
            size: partial(room.ask, "stored_sessions.py", "probe", size) for size, room in rooms.items()
        }
        small, large = interleaved(probes, setup.rounds).values()
    for probe in small[0]:
        before, after = (median(run[probe] for run in runs) * 1000 for runs in (small, large))
        yield Row(f"1,000,000 messages: {probe}", "ms", after, "100,000", before, 2)
