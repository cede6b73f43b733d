"""Making a task of an order, and changing the order when the task is resumed. Pure."""

import time
from dataclasses import fields, replace
from pathlib import Path

from veil.core.errors import UsageError
from veil.core.sessions import SessionInfo, new_id
from veil.core.tasks import Order, Task, TurnOptions
from veil.gate.policy import Policy
from veil.runtime import router
from veil.runtime.turns.structured import Answer
from veil.settings.loading import Configuration
from veil.settings.places import branch_of, worktree_of

MAX_PROMPT = 10_000_000
"""Characters."""
_TITLE = 80


def check_prompt(text: str) -> None:
    if not text.strip():
        raise UsageError("The prompt is empty. Say what the agent should do.")
    if len(text) > MAX_PROMPT:
        raise UsageError(
            f"The prompt is longer than {MAX_PROMPT:,} characters. Put it in a file for the agent to read."
        )


def check(config: Configuration, session: SessionInfo, options: TurnOptions) -> None:
    """Raises the `UsageError` that would keep such a task from starting, before it is queued."""
    agent = config.agent(session.agent, session.mode)
    Policy.of(config, agent, router.permission_mode(agent, options, router.chain(config, agent, options)[0]))
    if options.output_schema is not None:
        Answer(options.output_schema)


def new_task(
    session: SessionInfo, order: Order, task_id: str | None = None, parent_id: str | None = None
) -> Task:
    if order.prompt.strip() or not order.images:
        check_prompt(order.prompt)
    title = " ".join(order.prompt[: 10 * _TITLE].split())
    now, worktree = time.time(), worktree_of(Path(order.place.cwd))
    return Task(
        task_id=task_id or new_id(),
        session_id=session.session_id,
        status="queued",
        title=title if len(title) <= _TITLE else title[: _TITLE - 1] + "…",
        agent=session.agent,
        mode=session.mode,
        parent_id=parent_id,
        worktree=None if worktree is None else str(worktree),
        branch=None if worktree is None else branch_of(worktree),
        created_at=now,
        updated_at=now,
    )


def overridden(options: TurnOptions, changes: TurnOptions) -> TurnOptions:
    """A new choice of provider drops the old one, and the model that went with it."""
    if changes.provider or changes.prefer:
        options = replace(options, provider=None, prefer=None, model=None)
    given = {field.name: getattr(changes, field.name) for field in fields(changes)}
    return replace(options, **{name: value for name, value in given.items() if value is not None})
