"""The queues that there are."""

import hashlib
import os

from veil.core.tasks import Place

SHARED = "tasks"
"""For workers that the user has started."""
TICKS = "ticks"
CONCURRENCY = 8
"""How many tasks a worker runs at once, besides those of batches."""

_VOLATILE = "_", "SHLVL", "PWD", "OLDPWD"


def of_batch(batch_id: str) -> str:
    return f"batch-{batch_id}"


def of_environment(place: Place) -> str:
    """For a worker that Veil starts. No key is stored, so a task keeps its keys by having such a worker."""
    variables = sorted(item for item in os.environ.items() if item[0] not in _VOLATILE)
    return f"shell-{hashlib.sha256(ascii((place, variables)).encode()).hexdigest()[:16]}"


def batch_of(queue: str) -> str | None:
    return queue.removeprefix("batch-") if queue.startswith("batch-") else None
