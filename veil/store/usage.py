"""What has been spent, by task, by day and on each allowance."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache
from typing import Any

from sqlalchemy import Connection, Executable, Row, bindparam, delete, func, select

from veil.core.events import Used
from veil.core.usage import Spend, Usage
from veil.store.sql import storable, upsert
from veil.store.tables import allowances, usage

_COUNTS = "steps", "input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "estimates"
_DRAWS = "steps", "tokens", "cost_usd", "estimates"
_SUMS = [func.sum(usage.c[name]).label(name) for name in (*_COUNTS, "cost_usd")]
_DRAWN = select(allowances).where(allowances.c.id.in_(bindparam("ids", expanding=True)))


@dataclass(frozen=True, slots=True)
class Payer:
    task_id: str
    session_id: str
    agent: str
    allowances: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Drawn:
    steps: int = 0
    tokens: int = 0
    cost_usd: float = 0
    estimated: bool = False


@cache
def _additions(insert: Any) -> tuple[Executable, Executable]:
    """Building these takes longer than running them, and they run at every step."""
    spend, draw = insert(usage), insert(allowances)
    old, new = usage.c.cost_usd, spend.excluded.cost_usd
    sums = {name: usage.c[name] + spend.excluded[name] for name in _COUNTS}
    return (
        spend.on_conflict_do_update(
            index_elements=usage.primary_key, set_=sums | {"cost_usd": func.coalesce(old + new, old, new)}
        ),
        draw.on_conflict_do_update(
            index_elements=["id"],
            set_={name: allowances.c[name] + draw.excluded[name] for name in _DRAWS},
        ),
    )


def add(connection: Connection, payer: Payer, provider: str, used: Used) -> None:
    spend, draw = _additions(upsert(connection))
    spent = used.usage
    row = {
        "task_id": payer.task_id,
        "day": date.today().isoformat(),
        "provider": provider,
        "model": storable(used.model or ""),
        "metered": used.metered,
        "session_id": payer.session_id,
        "agent": payer.agent,
        "steps": used.steps,
        "input_tokens": spent.input_tokens,
        "output_tokens": spent.output_tokens,
        "cached_tokens": spent.cached_tokens,
        "cache_write_tokens": spent.cache_write_tokens,
        "estimates": int(spent.estimated),
        "cost_usd": spent.cost_usd,
    }
    connection.execute(spend, row)
    amounts = used.steps, spent.input_tokens + spent.output_tokens, spent.cost_usd or 0, int(spent.estimated)
    for id in sorted(payer.allowances):  # in one order, so that two writers cannot deadlock
        connection.execute(draw, {"id": id, **dict(zip(_DRAWS, amounts, strict=True))})


def drawn(connection: Connection, ids: Collection[str]) -> dict[str, Drawn]:
    rows = connection.execute(_DRAWN, {"ids": list(ids)})
    found = {row.id: Drawn(row.steps, row.tokens, row.cost_usd, row.estimates > 0) for row in rows}
    return dict.fromkeys(ids, Drawn()) | found


def renew(connection: Connection, allowance_id: str) -> None:
    connection.execute(delete(allowances).filter_by(id=allowance_id))


def metered_today(connection: Connection) -> float:
    today = select(func.sum(usage.c.cost_usd)).filter_by(day=date.today().isoformat(), metered=True)
    return connection.scalar(today) or 0.0


def _spend(row: Row[*tuple[Any, ...]], **group: Any) -> Spend:
    read, written, cached = int(row.input_tokens), int(row.output_tokens), int(row.cached_tokens)
    tokens = Usage(read, written, cached, row.cost_usd, int(row.cache_write_tokens), row.estimates > 0)
    return Spend(steps=int(row.steps), usage=tokens, **group)


@cache
def _totals_by(key: str) -> Executable:
    chosen = usage.c[key].in_(bindparam("ids", expanding=True))
    return select(usage.c[key], *_SUMS).where(chosen).group_by(usage.c[key])


def _totals(connection: Connection, key: str, ids: Sequence[str]) -> dict[str, Spend]:
    totals: dict[str, Spend] = {}
    for start in range(0, len(ids), 1000):  # databases cap a statement's parameters
        rows = connection.execute(_totals_by(key), {"ids": ids[start : start + 1000]})
        totals |= {row[0]: _spend(row) for row in rows}
    return totals


def of_tasks(connection: Connection, ids: Sequence[str]) -> dict[str, Spend]:
    return _totals(connection, "task_id", ids)


def of_sessions(connection: Connection, ids: Sequence[str]) -> dict[str, Spend]:
    return _totals(connection, "session_id", ids)


def report(connection: Connection, since: date) -> list[Spend]:
    """By day, agent and provider, with metered use apart."""
    names = "day", "agent", "provider", "metered"
    groups = [usage.c[name] for name in names]
    query = (
        select(*groups, *_SUMS).where(usage.c.day >= since.isoformat()).group_by(*groups).order_by(*groups)
    )
    return [_spend(row, **dict(zip(names, row, strict=False))) for row in connection.execute(query)]
