"""The time and memory that batches take."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import NamedTuple

from benchmarks import clients
from benchmarks.clients import Client
from benchmarks.figures import LINEAR, Row, Setup, interleaved
from benchmarks.model import Script, write_files
from benchmarks.room import open_room, resident_bytes


class Load(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def batch(setup: Setup) -> Iterator[Row]:
    """200 tasks of 10 steps, all at once."""
    veil, agents = clients.veil(concurrency=200), clients.openai_agents(setup.peers)
    peers = agents, clients.pydantic_ai(setup.peers)
    runs = interleaved({c.name: partial(load, c, 200, 10) for c in (veil, *peers)}, setup.rounds)
    loads = {name: Load(*map(median, zip(*each, strict=True))) for name, each in runs.items()}
    for peer in peers:
        ours, theirs = loads[veil.name], loads[peer.name]
        time, memory = (0.5, 0.75) if peer is agents else (None, None)
        yield Row("Batch of 200 x 10 steps, time", "s", ours.seconds, peer.name, theirs.seconds, time)
        yield Row("Batch of 200 x 10 steps, CPU", "s", ours.cpu_seconds, peer.name, theirs.cpu_seconds, None)
        yield Row(
            "Batch of 200 x 10 steps, memory", "MB", ours.megabytes, peer.name, theirs.megabytes, memory
        )


def scaling(setup: Setup) -> Iterator[Row]:
    """A batch of 10,000 items against one of 1,000. It takes minutes, so it has one round."""
    small, large = (load(clients.veil(concurrency=32), items, 1) for items in (1000, 10_000))
    yield Row(
        "Batch of 10,000, time per item", "ms", large.seconds / 10, "1,000 items", small.seconds, LINEAR
    )
    yield Row(
        "Batch of 10,000, CPU per item",
        "ms",
        large.cpu_seconds / 10,
        "1,000 items",
        small.cpu_seconds,
        LINEAR,
    )
    yield Row("Batch of 10,000, memory", "MB", large.megabytes, "1,000 items", small.megabytes, 1.5)


def load(client: Client, tasks: int, reads: int) -> Load:
    """From the start of the process to its end, and the peak of its whole tree."""
    ended = threading.Event()
    peaks: list[Future[int]] = []
    with open_room() as room, ThreadPoolExecutor(1) as watcher:
        write_files(room.project, reads)
        client.work(room, Script(0))  # makes the databases
        try:
            cost = client.work(
                room, Script(reads), tasks, lambda pid: peaks.append(watcher.submit(_peak, pid, ended))
            )
        finally:
            ended.set()
    return Load(cost.seconds, cost.cpu_seconds, peaks[0].result() / 1e6)


def _peak(pid: int, ended: threading.Event) -> int:
    """By sampling, since the kernel's own peak starts from the size of the process that forked."""
    peak = 0
    while not ended.wait(0.1):
        peak = max(peak, resident_bytes(pid))
    return peak
