"""Costs, routes and times in a few printable words."""

import math
import time
from datetime import date, datetime

from veil.core.tasks import Task
from veil.core.usage import Quota, Usage
from veil.core.wording import one_line


def dollars(cost: float | None, estimated: bool = False) -> str:
    if cost is None:
        return "unknown"
    return ("~" if estimated else "") + (f"${cost:.4f}" if 0 < cost < 0.1 else f"${cost:,.2f}")


def spent(usage: Usage) -> str:
    tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
    return tokens if usage.cost_usd is None else f"{tokens}, {dollars(usage.cost_usd, usage.estimated)}"


def route(provider: str | None, model: str | None) -> str:
    return one_line(f"{provider} ({model})" if provider and model else provider or "")


def moment(timestamp: float) -> str:
    when = datetime.fromtimestamp(timestamp)
    return f"today {when:%H:%M}" if when.date() == date.today() else f"{when:%Y-%m-%d %H:%M}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(max(0, math.ceil(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def plan(window: Quota) -> str:
    """As in `five hour: 96% used, resets today 14:00 (as of 2 min 5 s ago)`."""
    resets = f", resets {moment(window.resets_at)}" if window.resets_at else ""
    age = f" (as of {duration(time.time() - window.reported_at)} ago)" if window.reported_at else ""
    return f"{one_line(window.window.replace('_', ' '), 40)}: {window.used_percent:.0f}% used{resets}{age}"


def status(task: Task) -> str:
    return f"sleeping until {moment(task.sleeping_until)}" if task.sleeping_until else task.status
