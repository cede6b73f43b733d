"""What Veil adds to the real `claude` and `codex`, and how fast a turn changes engines."""

import re
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import permutations
from statistics import median
from typing import Any

from benchmarks.figures import LINEAR, Row, Setup, medians
from benchmarks.room import PROGRAMS, VEIL, Invalid, open_room
from veil.testing import ENGINES, End, Fail, Plan, Reply, ScriptedModel, Seen

_BARE = {"claude-cli": "bare SDK", "codex-cli": "bare app-server"}
_DUMMY_LOGIN = {
    "claudeAiOauth": {
        "accessToken": "dummy",
        "refreshToken": "dummy",
        "expiresAt": 9_999_999_999_999,
        "scopes": ["user:inference"],
        "subscriptionType": "max",
    }
}


def warm(setup: Setup) -> Iterator[Row]:
    """A turn on a CLI that is already running, through Veil and without it."""
    for engine, bare in _BARE.items():
        runs = [warm_turn(engine, 40) for _ in range(setup.rounds)]
        ours, theirs = (median(run[side] for run in runs) for side in ("veil", "bare"))
        yield Row(f"Warm turn on `{engine}`", "ms", ours, bare, theirs, 1.25)


def warm_turn(engine: str, turns: int) -> dict[str, float]:
    """The median milliseconds of each side. The answers prove that each kept its whole conversation."""

    def reply(seen: Seen) -> str:
        return f"Answer {len(seen.texts('assistant')) + 1}."

    with open_room() as room, ScriptedModel(reply, record=False) as model:
        room.configure(cli=model.provider(engine))
        taken = room.ask("warm_turns.py", turns)
    for side, answers in taken.items():
        if [text for text, _ in answers] != [f"Answer {n}." for n in range(1, turns + 1)]:
            raise Invalid(f"The {side} side of {engine} gave the wrong answers: {answers[:3]}")
    return {side: median(seconds for _, seconds in answers[1:]) * 1000 for side, answers in taken.items()}


def failover(setup: Setup) -> Iterator[Row]:
    """From a usage limit to the first request of the next engine, on every ordered pair."""
    for state, limit in {"warm": 1.0, "cold": 2.5}.items():
        pairs = {f"{a} {b}": partial(handover, a, b, state == "warm") for a, b in permutations(ENGINES, 2)}
        took = medians(pairs, setup.rounds)
        for engine in ENGINES:
            slower = max(seconds for pair, seconds in took.items() if pair.endswith(engine))
            yield Row(f"Failover to `{engine}`, {state}", "s", slower, "the limit", limit, 1)


def handover(first: str, second: str, warm: bool) -> float:
    """Seconds. Cold is a `veil task`; warm is the second failover of one process, in a new session."""
    failed_at: list[float] = []

    def fail(seen: Seen) -> Fail:
        failed_at.append(time.monotonic())
        return Fail.usage_limit()

    with open_room() as room, ScriptedModel(fail) as a, ScriptedModel(lambda seen: "Done.") as b:
        room.configure(a=a.provider(first), b=b.provider(second))
        cost = room.run([sys.executable, PROGRAMS / "two_tasks.py", "Go."] if warm else [VEIL, "task", "Go."])
    tasks = 2 if warm else 1
    asked = [seen.prompt for seen in b.requests]
    if (len(failed_at), asked, cost.output.split()) != (tasks, ["Go."] * tasks, ["Done."] * tasks):
        raise Invalid(f"The turn did not go from {first} to {second} once for each task.")
    return b.requests[-1].at - failed_at[-1]


def prewarm(setup: Setup) -> Iterator[Row]:
    """From a chat's first usage limit to the next engine's request, after a report of 90% used."""
    pairs = {f"{a} {b}": partial(foreseen_handover, a, b) for a in _BARE for b in ENGINES if a != b}
    took = medians(pairs, setup.rounds)
    for engine in ENGINES:
        slower = max(seconds for pair, seconds in took.items() if pair.endswith(engine))
        yield Row(f"Failover to `{engine}`, first in a chat", "s", slower, "the limit", 0.3, 1)


def foreseen_handover(first: str, second: str) -> float:
    """Seconds."""

    def reply(seen: Seen) -> Reply:
        return Fail.usage_limit() if seen.prompt == "Go." else ["Hello.", End(plan=Plan(90))]

    with open_room() as room, ScriptedModel(reply) as a, ScriptedModel(lambda seen: "Done.") as b:
        login: dict[str, Any] = {}
        if first == "claude-cli":  # it reports a plan only on a subscription
            room.write(".claude/.credentials.json", _DUMMY_LOGIN)
            login = {"api_key": None, "env": {"HTTPS_PROXY": a.url, "NO_PROXY": "127.0.0.1"}}
        room.configure(a=a.provider(first, **login), b=b.provider(second))
        cost = room.run([sys.executable, PROGRAMS / "chat_to_limit.py", "Go."])
    asked = [[seen.prompt for seen in model.requests] for model in (a, b)]
    if (asked, cost.output.split()) != ([["Hello.", "Go."], ["Go."]], ["Done."]):
        raise Invalid(f"The chat did not go from {first} to {second} at its second turn.")
    return b.requests[0].at - a.requests[-1].at


def history(setup: Setup) -> Iterator[Row]:
    """A hand-over of 1,000,000 tokens beside one of 100,000, for each 100,000 tokens."""
    cases = {
        "to a 2M window": ("openai", 2_000_000),
        "to a 32k window": ("openai", 32_000),
        "to `claude-cli`": ("claude-cli", 200_000),
        "to `codex-cli`": ("codex-cli", 272_000),
    }
    for name, case in cases.items():
        runs = {size: [long_handover(*case, size) for _ in range(setup.rounds)] for size in (10**5, 10**6)}
        for measure, unit in ("time", "s"), ("memory", "MB"):
            small, large = (median(run[unit] for run in runs[size]) * 10**5 / size for size in runs)
            yield Row(f"1M tokens {name}, {measure} per 100k", unit, large, "100k tokens", small, LINEAR)


def long_handover(engine: str, window: int, tokens: int) -> dict[str, float]:
    """The answer proves that every step reached the model, in the history or through the summaries."""

    def reply(seen: Seen) -> str:
        text = " ".join(str(item.call.arguments) if item.call else item.text for item in seen.items)
        steps = {int(step) for step in re.findall(r"step-(\d+)\b", text)}
        known = max(map(int, re.findall(r"The first (\d+) steps", text)), default=0)
        while known in steps:
            known += 1
        return f"The first {known} steps are done."

    with open_room() as room, ScriptedModel(reply, record=False, context_window=window) as model:
        room.configure(a=model.provider(engine, context_window=window))
        taken = room.ask("hand_over.py", "run", room.ask("hand_over.py", "store", tokens))
    if taken["output"] != f"The first {tokens // 1000} steps are done.":
        raise Invalid(f"{engine} did not get all of {tokens} tokens: {taken['output']}")
    return {"s": taken["seconds"], "MB": max(taken["bytes"], 1) / 1e6}
