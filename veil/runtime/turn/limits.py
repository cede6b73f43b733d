"""What ends a turn that would go on: steps, tokens, dollars, a plan's reserve, and going round in circles."""

import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from datetime import date, datetime, timedelta

import anyio

from veil.core.errors import BudgetSpent, EngineError, LimitReached
from veil.core.events import Sleeping, Used
from veil.core.messages import ToolCall, ToolResult
from veil.core.tasks import Allowance, TurnOptions
from veil.core.usage import UNKNOWN_RESET_SECONDS
from veil.core.wording import count
from veil.runtime.routing import Route
from veil.runtime.turn.state import TurnState
from veil.settings.agent import Agent
from veil.settings.models import Budget
from veil.settings.sections import Limits
from veil.store import quotas, usage
from veil.store.cooldowns import Cooldown
from veil.store.database import Database
from veil.store.usage import Drawn, Payer

REPEATS = 5
"""Rounds of the same calls with the same results before a nudge. Twice as many stop the turn."""
FAILURES = 8
"""The same, for steps in which every call fails."""
_LONGEST_CYCLE = 3
_GOAL_CHARACTERS = 2000


def _own_allowance(task_id: str, options: TurnOptions, limits: Limits) -> tuple[Allowance, ...]:
    """One, or none if the task has no limit."""
    steps, tokens, usd = (
        getattr(limits, name) if getattr(options, name) is None else getattr(options, name)
        for name in ("max_steps", "max_tokens", "max_usd")
    )
    return () if (steps, tokens, usd) == (None, None, None) else (Allowance(task_id, steps, tokens, usd),)


class ReserveReached(EngineError):
    """What is left of a plan is the person's. The provider itself is in working order."""

    def __init__(self, reserve: Cooldown) -> None:
        super().__init__("quota", reserve.message, retry_at=reserve.until)


async def sleep_until(
    state: TurnState, until: float, reason: str, woken: Callable[[], Awaitable[object]] | None = None
) -> None:
    state.change(sleeping_until=until)
    await state.save()
    state.log.publish(Sleeping(until, reason))
    try:
        # By the wall clock, which runs on while a laptop sleeps.
        while (left := until - time.time()) > 0 and not (woken and await woken()):
            await anyio.sleep(min(left, 1))
    finally:
        state.change(sleeping_until=None)
    await state.save()


def _spent(allowance: Allowance, drawn: Drawn) -> str | None:
    if allowance.max_steps is not None and drawn.steps >= allowance.max_steps:
        return count(allowance.max_steps, "step")
    if allowance.max_tokens is not None and drawn.tokens >= allowance.max_tokens:
        return count(allowance.max_tokens, "token")
    if allowance.max_usd is not None and drawn.cost_usd >= allowance.max_usd:
        return f"${allowance.max_usd:g}" + (", by an estimated price" if drawn.estimated else "")
    return None


async def check_allowances(database: Database, task_id: str, allowances: Sequence[Allowance]) -> None:
    """Raises `LimitReached`."""
    if limited := [allowance for allowance in allowances if allowance != Allowance(allowance.id)]:
        drawn = await database.quick(usage.drawn, [allowance.id for allowance in limited])
        for allowance in limited:
            if limit := _spent(allowance, drawn[allowance.id]):
                if allowance.id == task_id:
                    raise LimitReached(f"The task reached its limit of {limit}.")
                raise BudgetSpent(f"The task reached a shared limit of {limit}.")


class Meter:
    """Limits are checked between steps, so the step that crosses one is finished and paid for."""

    def __init__(self, state: TurnState, agent: Agent, options: TurnOptions, budget: Budget) -> None:
        task, request = state.task, state.request
        self.allowances = (*request.allowances, *_own_allowance(task.task_id, options, agent.limits))
        self.payer = Payer(task.task_id, task.session_id, agent.name, tuple(a.id for a in self.allowances))
        self.loops = LoopDetector(None if agent.mode == "chat" else request.prompt, agent.limits.remind_every)
        self._state, self._database, self._daily_usd = state, state.log.host.database, budget.daily_usd
        self._wait = budget.on_exhaustion == "wait" if options.wait is None else options.wait
        top, *below = *(ancestor.mode for ancestor in request.ancestors), agent.mode
        self._attended = top == "chat" and all(mode == "subagent" for mode in below)
        self._needs_prices = budget.daily_usd is not None or any(
            a.max_usd is not None for a in self.allowances
        )

    async def check(self, metered: bool) -> None:
        """Raises `LimitReached`, or sleeps until tomorrow if that is what the user wants."""
        await check_allowances(self._database, self.payer.task_id, self.allowances)
        while (
            metered and self._daily_usd and await self._database.run(usage.metered_today) >= self._daily_usd
        ):
            reason = f"Today's budget of ${self._daily_usd:g} is spent."
            if not self._wait:
                raise LimitReached(f"{reason} Raise budget.daily_usd, or resume tomorrow.")
            midnight = datetime.combine(date.today() + timedelta(days=1), datetime.min.time())
            await sleep_until(self._state, midnight.timestamp(), reason)

    async def reserve(self, route: Route) -> Cooldown | None:
        """A cooldown, for this turn alone, of a provider whose plan is down to its `reserve_percent`."""
        kept: float = getattr(route.settings, "reserve_percent", 0)
        if self._attended or not kept:
            return None
        plan = (await self._database.quick(quotas.current)).get(route.account, [])
        if not (low := [window for window in plan if window.used_percent >= 100 - kept]):
            return None
        until = max(w.resets_at or (w.reported_at or 0) + UNKNOWN_RESET_SECONDS for w in low)
        used = max(window.used_percent for window in low)
        message = f"{used:.0f}% of its plan is used, and reserve_percent keeps {kept:g}% for you."
        return Cooldown(route.key, route.provider, route.model, "reserve", message, until)

    def charge(self, provider: str, used: Used) -> None:
        """Put a summary on the task's bill. It counts as no step."""
        self._state.change(usage=self._state.task.usage + used.usage)
        self.observe(provider, used)
        self._state.log.publish(Used(used.usage, metered=used.metered, steps=0))

    def observe(self, provider: str, used: Used) -> None:
        if self._needs_prices and used.steps and used.usage.cost_usd is None:
            self._needs_prices = False
            self._state.log.warn(
                f"The price of {used.model or 'this model'} is unknown, so dollar limits do not count it. "
                f"Set providers.{provider}.prices."
            )


class LoopDetector:
    """Notices an agent that is going nowhere, and reminds a long task of its goal."""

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
