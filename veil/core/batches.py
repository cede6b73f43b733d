"""Many tasks that are started, budgeted and resumed as one."""

from dataclasses import dataclass, field
from typing import Any

from veil.core.messages import Image
from veil.core.sessions import SessionInfo
from veil.core.tasks import Status, TurnOptions

CONCURRENCY = 4


@dataclass(frozen=True, slots=True)
class Item:
    prompt: str
    input: Any
    """What it was made from, as JSON. It comes back with the result."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchOrder:
    """What holds for all the items of a batch."""

    title: str
    key: str | None = None
    """Starting a batch again in the same folder, with the same key and agent, resumes it."""
    agent: str | None = None
    options: TurnOptions = field(default_factory=TurnOptions)
    """Its limits are those of each item."""
    images: tuple[Image, ...] = ()
    """As the user gave them. They are part of the key, which must not depend on how they are scaled."""
    concurrency: int = CONCURRENCY
    worktree: bool = False
    max_steps: int | None = None
    max_tokens: int | None = None
    max_usd: float | None = None
    """These three cover the whole batch, over all its runs."""
    retry_failed: bool = False
    fresh: bool = False
    output: str | None = None
    """The file that gets the results, also when workers go on with the batch."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Batch:
    """A batch's progress. As JSON, this is what `veil batches show --json` prints."""

    batch_id: str
    title: str
    concurrency: int
    total: int
    done: int
    """The items that have a result, good or bad."""
    counts: dict[Status, int]
    steps: int
    tokens: int
    cost_usd: float | None
    estimated: bool = False
    """Some of the cost is by the price of a similar model."""
    providers: tuple[str, ...]
    """Those that the running items are on."""
    created_at: float
    paused: bool = False
    """It has items left, and nothing works on them until it is resumed."""
    pause_reason: str | None = None
    resets_at: float | None = None
    """If its providers were spent: when the first is due again."""
    sleeping_until: float | None = None
    """If all its running items sleep: when the first wakes."""


def batch_of(session: SessionInfo) -> str | None:
    """The id of the batch that the session is an item of."""
    kind, _, batch_id = (session.origin or "").partition(":")
    return batch_id if kind == "batch" else None
