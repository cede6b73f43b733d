"""How much of each subscription plan is used, as its provider last said."""

import time
from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, delete, func, select

from veil.core.usage import Quota
from veil.store.sql import storable, upsert
from veil.store.tables import quotas

TRUSTED_SECONDS = 3600
"""For a report that names no reset."""
_CURRENT = (
    select(quotas)
    .where(func.coalesce(quotas.c.resets_at, quotas.c.reported_at + TRUSTED_SECONDS) > bindparam("now"))
    .order_by(quotas.c.resets_at, quotas.c.period)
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


def clear(connection: Connection, provider: str | None) -> None:
    """Those of one provider, or all."""
    connection.execute(delete(quotas).filter_by(provider=provider) if provider else delete(quotas))
