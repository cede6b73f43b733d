"""A batch over the three engines in which each item counts once, for tests that kill its processes.

DRILL_ITEMS=200 gives it its full size.
"""

import os
import threading
from collections import Counter
from pathlib import Path

from tests.queue.support import lines_of
from veil.core.history import UNKNOWN_OUTCOME
from veil.testing import ENGINES, Call, Fail

ITEMS = int(os.environ.get("DRILL_ITEMS", "8"))
COMMAND = "task", "--batch", "items.csv", "--template", "item {n}", "--concurrency", "3"


class Drill:
    """The model's side. The two CLIs lead the chain, and each hits its limit just after a tool has run."""

    def __init__(self):
        Path("items.csv").write_text("N;note\n" + "".join(f"{n};x\n" for n in range(ITEMS)))
        self.answers = Counter()
        self.held, self.released = set(), threading.Event()
        self.holds = {ITEMS // 2, ITEMS - 2}
        """Items whose first answer never comes, so that a kill finds them half done."""
        self._share = Counter(dict.fromkeys(ENGINES[1:], max(1, ITEMS // 20)))

    def providers(self, model):
        return {engine: model.provider(engine) for engine in (*ENGINES[1:], ENGINES[0])}

    def __call__(self, seen):
        n = int(seen.prompt.split()[-1])
        if not seen.results:
            return Call("bash", command=f"echo {n} >> ran")
        if seen.engine != "openai":
            if self._share[seen.engine] <= 0:
                return Fail.usage_limit(3600)
            self._share[seen.engine] -= 1
        elif n in self.holds - self.held:
            self.held.add(n)
            self.released.wait(150)
            return "too late"
        # As a model is told to, it looks before it repeats a call whose outcome is unknown.
        if seen.results[-1].startswith(UNKNOWN_OUTCOME) and str(n) not in Path("ran").read_text().split():
            return Call("bash", command=f"echo {n} >> ran")
        self.answers[seen.engine] += 1
        return f"result {n}"

    def check(self, output):
        lines = lines_of(output)
        assert [(line["status"], line["output"], line["input"]["N"]) for line in lines] == [
            ("completed", f"result {n}", str(n)) for n in range(ITEMS)
        ]
        assert sorted(map(int, Path("ran").read_text().split())) == list(range(ITEMS))
        assert {line["provider"] for line in lines} == set(ENGINES)
        failures = {a["error"]["kind"] for line in lines for a in line["attempts"] if a["error"]}
        assert failures == {"quota"}
        return lines
