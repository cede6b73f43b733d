"""The CPU that one step of a long task takes."""

from collections.abc import Iterator
from functools import partial

from benchmarks import clients
from benchmarks.clients import Client
from benchmarks.figures import Row, Setup, medians
from benchmarks.model import Script, write_files
from benchmarks.room import cpu_seconds, open_room


def steps(setup: Setup) -> Iterator[Row]:
    """CPU per step at 200 and 1,000 steps, each reading a 2 KB file, on both API forms."""
    # The two libraries would take minutes over 1,000 steps.
    libraries = clients.openai_agents(setup.peers), clients.pydantic_ai(setup.peers)
    for api, count, others in ("chat", 200, libraries), ("responses", 200, ()), ("chat", 1000, ()):
        veil, pi = clients.veil(api=api), clients.pi(setup.peers, api)
        peers = pi, *others
        figures = medians({c.name: partial(per_step, c, count) for c in (veil, *peers)}, setup.rounds)
        for peer in peers:
            measure = f"CPU per step, {count:,} steps{'' if api == 'chat' else ', Responses'}"
            target = 0.34 if peer is pi else None
            yield Row(measure, "ms", figures[veil.name], peer.name, figures[peer.name], target)


def per_step(client: Client, count: int) -> float:
    """Milliseconds, by the client's CPU clock from its second request to its last."""
    pids: list[int] = []
    clock: list[float] = []

    def asked(reads: int) -> None:
        if reads in (1, count):
            clock.append(cpu_seconds(pids[0]))

    with open_room() as room:
        write_files(room.project, count)
        client.work(room, Script(count, asked=asked), started=pids.append)
    return (clock[-1] - clock[0]) * 1000 / (count - 1)
