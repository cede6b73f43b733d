"""Steps, tokens and dollars: those of a task, of the tasks above it, and of the day."""

import time
from collections.abc import Sequence
from datetime import date, datetime, timedelta

import anyio

from veil.core.errors import BudgetSpent, LimitReached
from veil.core.events import Sleeping, Used
from veil.core.tasks import Allowance, TurnOptions
from veil.core.wording import count
from veil.runtime.conversation.ledger import Ledger
from veil.settings.models import Budget
from veil.settings.sections import Limits
from veil.store import usage
from veil.store.database import Database
from veil.store.usage import Drawn


def own_allowance(task_id: str, options: TurnOptions, limits: Limits) -> tuple[Allowance, ...]:
    """One, or none if the task has no limit."""
    steps, tokens, usd = (
        getattr(limits, name) if getattr(options, name) is None else getattr(options, name)
        for name in ("max_steps", "max_tokens", "max_usd")
    )
    return () if (steps, tokens, usd) == (None, None, None) else (Allowance(task_id, steps, tokens, usd),)


async def sleep_until(ledger: Ledger, until: float, reason: str) -> None:
    ledger.publish(Sleeping(until, reason))
    while (left := until - time.time()) > 0:  # by the wall clock, which runs on while a laptop sleeps
        await anyio.sleep(min(left, 5))


def _spent(allowance: Allowance, drawn: Drawn) -> str | None:
    if allowance.max_steps is not None and drawn.steps >= allowance.max_steps:
        return count(allowance.max_steps, "step")
    if allowance.max_tokens is not None and drawn.tokens >= allowance.max_tokens:
        return count(allowance.max_tokens, "token")
    if allowance.max_usd is not None and drawn.cost_usd >= allowance.max_usd:
        return f"${allowance.max_usd:g}"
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

    def __init__(
        self,
        database: Database,
        ledger: Ledger,
        task_id: str,
        allowances: Sequence[Allowance],
        budget: Budget,
        wait: bool | None,
    ) -> None:
        self.allowances = tuple(allowances)
        self._database, self._ledger, self._task_id, self._daily_usd = (
            database,
            ledger,
            task_id,
            budget.daily_usd,
        )
        self._wait = budget.on_exhaustion == "wait" if wait is None else wait
        self._needs_prices = budget.daily_usd is not None or any(a.max_usd is not None for a in allowances)

    async def check(self, metered: bool) -> None:
        """Raises `LimitReached`, or sleeps until tomorrow if that is what the user wants."""
        await check_allowances(self._database, self._task_id, self.allowances)
        while (
            metered and self._daily_usd and await self._database.run(usage.metered_today) >= self._daily_usd
        ):
            reason = f"Today's budget of ${self._daily_usd:g} is spent."
            if not self._wait:
                raise LimitReached(f"{reason} Raise budget.daily_usd, or resume tomorrow.")
            midnight = datetime.combine(date.today() + timedelta(days=1), datetime.min.time())
            await sleep_until(self._ledger, midnight.timestamp(), reason)

    def observe(self, provider: str, used: Used) -> None:
        if self._needs_prices and used.steps and used.usage.cost_usd is None:
            self._needs_prices = False
            self._ledger.warn(
                f"The price of {used.model or 'this model'} is unknown, so dollar limits do not count it. "
                f"Set providers.{provider}.prices."
            )
