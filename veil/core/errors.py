"""The failures that Veil expects. Anything else is a bug and propagates."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

ErrorKind = Literal[
    "transient",  # a 5xx, a cut stream: the same request may work in a moment
    "rate_limit",
    "quota",  # a usage limit, or no credit left
    "auth",
    "unavailable",  # no binary, no server, no such model
    "crashed",  # the CLI ended with no final event, or spoke nonsense
    "silent",  # the watchdog ran out
    "overflow",  # the history does not fit the model's window
    "session_lost",  # the CLI no longer has the session that Veil bound to
    "rejected",  # this one request was refused; others may work
    "unsupported",  # the engine cannot do what the turn needs, or cannot enforce its rules
]


class VeilError(Exception):
    """A failure whose message is written for the user and says what to do next."""


class UsageError(VeilError):
    """The request cannot be carried out as it was given."""


class SettingsError(UsageError):
    """A settings or agent file is wrong, or no provider is set up."""


class NotFound(UsageError):
    """No session, task, agent or provider goes by that name."""


class SessionBusy(VeilError):
    """A turn is running in this session, here or in another process."""


class StoreError(VeilError):
    """The database cannot be read or written."""


class CommitInDoubt(StoreError):
    """The connection broke while a write was being committed, so that may or may not have been stored."""


class LeaseLost(StoreError):
    """Another process has taken the session over, so this one may neither write nor run a tool."""


class LimitReached(VeilError):
    """One of Veil's own limits ends the turn. It can be resumed."""


class BudgetSpent(LimitReached):
    """The limit is one that the task shares with its batch or its parent."""


class ChainExhausted(VeilError):
    """Every provider has failed. `kind` is that of the last failure."""

    def __init__(self, kind: str, message: str, resets_at: float | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.resets_at = resets_at
        """If none can work and a limit is the cause: when the first is due again."""


class ToolError(Exception):
    """A tool could not do its job. The model gets the message as an error result."""


class EngineError(VeilError):
    """A provider failed. The kind alone decides what the runtime does next."""

    def __init__(
        self,
        kind: ErrorKind,
        message: str,
        *,
        retry_at: float | None = None,
        context_window: int | None = None,
    ) -> None:
        super().__init__(message)
        self.kind: ErrorKind = kind
        self.retry_at = retry_at
        """When the provider says that it will work again, in seconds since the epoch."""
        self.context_window = context_window
        """Of an overflow: how many tokens a request may have, if the provider has said."""


class NoTurn(VeilError):
    """No turn is running in the session."""


def describe_bug(error: BaseException) -> str:
    """An unexpected exception in one line, with the place that raised it. The debug log gets the rest."""
    import logging
    import traceback

    error = sole(error)
    logging.getLogger("veil").debug("An unexpected exception.", exc_info=error)
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    places = "".join(f" at {frame.filename}:{frame.lineno}" for frame in frames)
    return f"A bug in Veil or in a plugin: {error!r}{places}."


def sole(error: BaseException) -> BaseException:
    """The exception that task groups have wrapped. Of several, a bug comes before an expected failure."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    leaves = [sole(inner) for inner in error.exceptions]
    return next((leaf for leaf in leaves if not isinstance(leaf, VeilError)), leaves[0])


@contextmanager
def ungrouped() -> Iterator[None]:
    """Let the `sole` exception out of the block in place of a group, with its own cause."""
    try:
        yield
    except BaseExceptionGroup as group:
        error = sole(group)
        raise error from error.__cause__
