"""How much of each subscription plan is used, as its provider last said."""

import time
from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, delete, func, select

from veil.core.usage import UNKNOWN_RESET_SECONDS, Quota
from veil.store.sql import storable, upsert
from veil.store.tables import extra_usage, quotas

_CURRENT = (
    select(quotas)
    .where(func.coalesce(quotas.c.resets_at, quotas.c.reported_at + UNKNOWN_RESET_SECONDS) > bindparam("now"))
    .order_by(quotas.c.resets_at, quotas.c.period)
)
_PAID_UNTIL = select(extra_usage.c.until).where(
    extra_usage.c.key == bindparam("key"), extra_usage.c.until > bindparam("now")
)


def report(connection: Connection, account: str, provider: str, quota: Sequence[Quota]) -> None:
    for window in quota:
        row = {name: getattr(window, name) for name in ("used_percent", "resets_at", "reported_at")}
        key = {"account": account, "period": storable(window.window)}
        new = upsert(connection)(quotas).values(provider=provider, **key, **row)
        connection.execute(new.on_conflict_do_update(index_elements=list(key), set_=row))


def current(connection: Connection) -> dict[str, list[Quota]]:
    """By account. A window that has reset since its report is left out."""
    found: dict[str, list[Quota]] = {}
    for row in connection.execute(_CURRENT, {"now": time.time()}):
        window = Quota(row.period, row.used_percent, row.resets_at, row.reported_at)
        found.setdefault(row.account, []).append(window)
    return found


def note_paid(connection: Connection, key: str, provider: str, until: float | None) -> None:
    """By a route's key, since a plan may be used up for one model alone."""
    if until is None:
        connection.execute(delete(extra_usage).filter_by(key=key))
    else:
        new = upsert(connection)(extra_usage).values(key=key, provider=provider, until=until)
        connection.execute(new.on_conflict_do_update(index_elements=["key"], set_={"until": until}))


def paid_until(connection: Connection, key: str) -> float | None:
    until: float | None = connection.scalar(_PAID_UNTIL, {"key": key, "now": time.time()})
    return until


def clear(connection: Connection, provider: str | None) -> None:
    """Those of one provider, or all."""
    for table in quotas, extra_usage:
        connection.execute(delete(table).filter_by(provider=provider) if provider else delete(table))
