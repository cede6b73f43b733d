"""What a seed stands for: a chain of engines, the agent's work, and the faults that will meet it."""

import itertools
import random
from dataclasses import dataclass

from tests.storm.agent import Effect, Job

ENGINES = ("chat", "responses", "claude-cli", "codex-cli")
"""The first two are the forms of the `openai` engine's API."""

KINDS = {
    # How often each is drawn, and the moments at which it can strike.
    "401": (10, ["request"]),
    "402": (10, ["request"]),
    "429": (10, ["request"]),
    "500": (10, ["request"]),
    "cut": (12, ["reply"]),
    "stall": (3, ["reply"]),
    "malformed": (12, ["reply"]),
    "kill-cli": (16, ["start-up", "reply", "tool", "commit"]),
    "kill-veil": (7, ["start-up", "reply", "tool", "commit"]),
    "signal": (3, ["reply", "tool", "commit"]),
    "cancel": (50, ["reply", "tool", "commit"]),
    "brief-lock": (7, ["reply", "tool"]),
    "long-lock": (1, ["start-up", "reply", "tool"]),
    "full-disk": (3, ["start-up", "reply", "tool"]),
    "restart-db": (16, ["reply", "tool"]),
    "stop-worker": (5, ["reply", "tool"]),
    "kill-undo": (20, ["undo"]),
    "kill-winner": (3, ["landing"]),
}
_RACERS = 5
_EVERYWHERE = ("401", "402", "429", "500", "cut", "stall", "malformed", "kill-cli")
_LOCAL = (*_EVERYWHERE, "kill-veil", "signal", "brief-lock", "long-lock", "full-disk")
_SHARED = (*_EVERYWHERE, "kill-veil", "signal", "restart-db", "stop-worker")


@dataclass(frozen=True)
class Part:
    """One part of the product, as the storm exercises it."""

    kinds: tuple[str, ...] = _LOCAL
    tools: tuple[str, ...] = ("count", "count", "count", "edit", "edit", "write")
    sessions: int = 1


PARTS = {
    "tasks": Part(),
    "summaries": Part(tools=("loud",)),
    "subagents": Part(tools=("count", "edit", "agent")),
    "processes": Part(tools=("count", "process")),
    "callers": Part((*_EVERYWHERE, "cancel", "brief-lock"), ("count", "count", "edit", "write", "agent")),
    "undo": Part((*_EVERYWHERE, "kill-veil", "signal", "brief-lock", "kill-undo")),
    "races": Part((*_EVERYWHERE, "kill-veil", "signal", "brief-lock", "kill-winner")),
    "background": Part(sessions=3),
    "batches": Part(sessions=8),
    "pg-tasks": Part(_SHARED, ("count",), 3),
    "pg-batches": Part(_SHARED, ("count",), 10),
}


@dataclass(frozen=True)
class Fault:
    kind: str
    moment: str
    step: int
    """It strikes at the first chance once the agents have made this many steps between them."""
    dial: float
    """From 0 to 1: how much of the reply gets through, how late the kill comes, how much room is left."""


@dataclass(frozen=True)
class Plan:
    seed: str
    part: str
    chain: list[str]
    retries: int
    sessions: list[list[Job]]
    """The tasks of each."""
    faults: list[Fault]

    @property
    def jobs(self):
        return [job for session in self.sessions for job in session]


def draw(seed, faults, kinds=tuple(KINDS), engines=None):
    """`seed` begins with the name of a part. Unless `engines` are given, half of the chains have no CLI."""
    name = seed.partition(".")[0]
    part, chance, numbers = PARTS[name], random.Random(seed), itertools.count(1)
    engines = engines or chance.choice([ENGINES, ENGINES[:2]])
    chain = chance.choices(engines, k=chance.choice([2, 6, 12, 18, 24, 24, 32, 32]))

    chain = chain[:_RACERS] if name == "races" else chain

    def job(steps, depth=0):
        return Job(next(numbers), [batch(depth) for _ in range(max(2, steps))])

    def batch(depth):
        tools = chance.choices(part.tools, k=chance.choice([1, 1, 2, 3]))
        return [job(2, depth + 1) if tool == "agent" and depth < 2 else effect(tool) for tool in tools]

    def effect(tool):
        fenced = tool == "process" or name.startswith("pg-")
        return Effect(next(numbers), tool.replace("agent", "count"), fenced)

    tasks = chance.randint(1, 2) if part.sessions == 1 else 1
    size = faults * 2 // (9 if "agent" in part.tools else 3) // tasks // part.sessions
    sessions = [[job(size) for _ in range(tasks)] for _ in range(part.sessions)]
    steps = sum(len(each.batches) + 1 for session in sessions for job in session for each in job.family)
    kinds = [kind for kind in part.kinds if kind in kinds]
    kinds = [kind for kind in kinds if kind != "kill-cli" or set(chain) - set(ENGINES[:2])]
    drawn = [
        Fault(kind, chance.choice(KINDS[kind][1]), chance.randrange(steps * 9 // 10), chance.random())
        for kind in (chance.choices(kinds, [KINDS[kind][0] for kind in kinds], k=faults) if kinds else ())
    ]
    return Plan(seed, name, chain, chance.choice([0, 2, 2]), sessions, sorted(drawn, key=lambda f: f.step))
