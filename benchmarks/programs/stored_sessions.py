"""Fills Veil's database with messages, or times the calls behind `veil sessions` on it.

They are timed in the process, since the start of a command would hide any growth.
"""

import json
import random
import sys
import time
from collections.abc import Awaitable, Callable, Sized
from itertools import accumulate
from statistics import median

import anyio

from veil.app import open_runtime
from veil.core.messages import Message, Text
from veil.core.sessions import SessionInfo
from veil.runtime.runtime import Runtime

PER_SESSION = 100
_WORDS = [f"word{rank}" for rank in range(1, 20_001)]
_ZIPF = list(accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))


async def fill(runtime: Runtime, sessions: int) -> dict[str, float]:
    """Each message has 20 words that are as frequent as a language's, and one word of its session's own."""
    dice = random.Random(0)
    for number in range(sessions):
        texts = (" ".join(dice.choices(_WORDS, cum_weights=_ZIPF, k=20)) for _ in range(PER_SESSION))
        history = [
            Message("assistant" if index % 2 else "user", (Text(f"{text} session{number}"),))
            for index, text in enumerate(texts)
        ]
        await runtime.sessions.add(SessionInfo(session_id="", cwd=runtime.place.cwd), history)
    return {}


async def probe(runtime: Runtime, sessions: int) -> dict[str, float]:
    """Median seconds. It fails if a call does not find what was stored."""
    archive = runtime.sessions
    oldest = (await archive.list(offset=sessions - 1))[0].session_id

    async def open_oldest() -> Sized:
        async with runtime.session(oldest) as session:
            return session.messages

    return {
        "list": await _timed(archive.list, 50),
        "search, a common word": await _timed(lambda: archive.search("word1"), 50),
        "search, a rare word": await _timed(lambda: archive.search("session0"), 1),
        "search, both words": await _timed(lambda: archive.search("word1 session0"), 1),
        "open the oldest": await _timed(open_oldest, PER_SESSION),
    }


async def _timed(call: Callable[[], Awaitable[Sized]], expected: int) -> float:
    times = []
    for _ in range(31):
        began = time.perf_counter()
        found = len(await call())
        times.append(time.perf_counter() - began)
        if found != expected:
            raise ValueError(f"It found {found}, not {expected}.")
    return median(times)


async def main(job: str, messages: str) -> None:
    async with open_runtime() as runtime:
        print(json.dumps(await {"fill": fill, "probe": probe}[job](runtime, int(messages) // PER_SESSION)))


if __name__ == "__main__":
    anyio.run(main, sys.argv[1], sys.argv[2])
