"""Which providers are in cooldown, for all processes to see."""

import time
from dataclasses import asdict, dataclass

from sqlalchemy import Connection, bindparam, delete, select

from veil.store.sql import storable, upsert
from veil.store.tables import cooldowns

_ACTIVE = select(cooldowns).where(cooldowns.c.until > bindparam("now"))


@dataclass(frozen=True, slots=True)
class Cooldown:
    key: str
    provider: str
    model: str | None
    kind: str
    message: str
    until: float


def start(connection: Connection, cooldown: Cooldown) -> None:
    row = asdict(cooldown) | {"message": storable(cooldown.message)}
    new = upsert(connection)(cooldowns).values(row)
    connection.execute(new.on_conflict_do_update(index_elements=["key"], set_=row))


def active(connection: Connection) -> dict[str, Cooldown]:
    rows = connection.execute(_ACTIVE, {"now": time.time()})
    return {row.key: Cooldown(**row._mapping) for row in rows}


def end(connection: Connection, key: str) -> None:
    connection.execute(delete(cooldowns).filter_by(key=key))


def clear(connection: Connection, provider: str | None) -> None:
    """Those of one provider, or all."""
    connection.execute(delete(cooldowns).filter_by(provider=provider) if provider else delete(cooldowns))
