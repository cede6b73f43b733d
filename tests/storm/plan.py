"""What a seed stands for: a chain of engines, the agent's work, and the faults that will meet it."""

import itertools
import random
from dataclasses import dataclass

from tests.storm.agent import Effect, Job
from veil.testing import ENGINES

KINDS = {
    # How often each is drawn, and the moments at which it can strike.
    "401": (10, ["request"]),
    "402": (10, ["request"]),
    "429": (10, ["request"]),
    "500": (10, ["request"]),
    "cut": (12, ["reply"]),
    "stall": (5, ["reply"]),
    "malformed": (12, ["reply"]),
    "kill-cli": (16, ["start-up", "reply", "tool", "commit"]),
    "kill-veil": (10, ["start-up", "reply", "tool", "commit"]),
    "brief-lock": (7, ["reply", "tool"]),
    "long-lock": (2, ["start-up", "reply", "tool"]),
    "full-disk": (5, ["start-up", "reply", "tool"]),
}


@dataclass(frozen=True)
class Fault:
    kind: str
    moment: str
    step: int
    """It strikes at the first chance once the agent has come this far."""
    dial: float
    """From 0 to 1: how much of the reply gets through, how late the kill comes, how much room is left."""


@dataclass(frozen=True)
class Plan:
    seed: str
    chain: list[str]
    retries: int
    jobs: list[Job]
    """The tasks of one session."""
    faults: list[Fault]


def draw(seed, kinds=tuple(KINDS), faults=20):
    chance = random.Random(seed)
    numbers = itertools.count(1)

    def batch():
        tools = chance.choices(["count", "edit", "write"], [3, 2, 1], k=chance.choice([1, 1, 2, 3]))
        return [Effect(next(numbers), tool) for tool in tools]

    def fault(steps):
        (kind,) = chance.choices(kinds, [KINDS[kind][0] for kind in kinds])
        return Fault(kind, chance.choice(KINDS[kind][1]), chance.randrange(steps), chance.random())

    chain = chance.choices(ENGINES, k=chance.choice([1, 2, 3, 6, 9, 9, 12, 12]))
    tasks = chance.randint(1, 2)
    jobs = [
        Job(number + 1, [batch() for _ in range(max(2, faults * 3 // 4 // tasks))]) for number in range(tasks)
    ]
    steps = sum(len(job.batches) + 1 for job in jobs)
    drawn = sorted((fault(steps) for _ in range(faults)), key=lambda fault: fault.step)
    return Plan(seed, chain, chance.choice([0, 2, 2]), jobs, drawn)
