"""Notices an agent that is going nowhere, and reminds a long task of its goal. Pure."""

from collections import deque

from veil.core.errors import LimitReached
from veil.core.messages import ToolCall, ToolResult

REPEATS = 5
"""Rounds of the same calls with the same results before a nudge. Twice as many stop the turn."""
FAILURES = 8
"""The same, for steps in which every call fails."""
_LONGEST_CYCLE = 3
_GOAL_CHARACTERS = 2000


class Progress:
    def __init__(self, goal: str | None, remind_every: int) -> None:
        self._goal, self._remind_every = goal, remind_every
        self._step: list[tuple[ToolCall, ToolResult]] = []
        self._recent: deque[int] = deque(maxlen=2 * REPEATS * _LONGEST_CYCLE)
        self._steps = self._failures = 0
        self._nudged = False

    def saw(self, call: ToolCall, result: ToolResult) -> None:
        self._step.append((call, result))

    def advice(self) -> str | None:
        """What to tell the model after the step that has just ended. Raises `LimitReached`."""
        step, self._step = self._step, []
        if not step:
            return None
        self._steps += 1
        self._failures = self._failures + 1 if all(result.is_error for _, result in step) else 0
        if any(call.name == "sleep" for call, _ in step):  # waiting for something is no loop
            self._recent.clear()
        else:
            self._recent.append(hash(frozenset((c.name, repr(c.arguments), r.text) for c, r in step)))
        rounds = self._rounds()
        if rounds >= 2 * REPEATS:
            raise LimitReached(f"The agent made the same calls {rounds} times, with the same results.")
        if self._failures >= 2 * FAILURES:
            raise LimitReached(f"Every tool call failed in the agent's last {self._failures} steps.")
        stuck = rounds >= REPEATS or self._failures >= FAILURES
        was_nudged, self._nudged = self._nudged, stuck
        if stuck and not was_nudged:
            trouble = "repeat the same calls with the same results" if rounds >= REPEATS else "fail"
            return (
                f"Your last steps all {trouble}. Try another way, or stop and say what is in your way. "
                "If this goes on, the turn will be ended."
            )
        if self._goal and self._steps % self._remind_every == 0:
            return f"A reminder of your task:\n\n{self._goal[:_GOAL_CHARACTERS]}"
        return None

    def _rounds(self) -> int:
        """How often the latest steps have come round, in cycles of up to `_LONGEST_CYCLE`."""
        recent = list(reversed(self._recent))
        return max(
            next((at for at, step in enumerate(recent) if step != recent[at % length]), len(recent)) // length
            for length in range(1, _LONGEST_CYCLE + 1)
        )
