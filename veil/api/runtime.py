"""Veil in a program: open it, run tasks, read what is stored."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Unpack, get_args

from veil import app
from veil.api.answering import CallbackAsker, M, OnApproval, OnQuestion
from veil.api.options import Options, turn_options
from veil.api.session import Session
from veil.core.changes import Changes
from veil.core.errors import UsageError
from veil.core.messages import Image, Message
from veil.core.sessions import Rewind, SessionInfo
from veil.core.tasks import Task
from veil.runtime import runtime
from veil.tools.python import from_function


class Runtime:
    """Made by `open_runtime`. Many tasks may use it at once."""

    def __init__(self, inner: runtime.Runtime, callbacks: CallbackAsker) -> None:
        self._inner, self._callbacks = inner, callbacks

    @asynccontextmanager
    async def session(
        self, id: str | None = None, *, agent: str | None = None, cwd: str | Path | None = None
    ) -> AsyncIterator[Session]:
        """A stored session, from any front end, or a new one. Raises `NotFound` and `SettingsError`.

        A new one works in `cwd`, if that is given, under that folder's settings.
        """
        if id is not None and cwd is not None:
            raise UsageError("A stored session works in its own folder. Give its id or a cwd, not both.")
        place = None if cwd is None else self._inner.pool.place_in(cwd)
        async with self._inner.session(id, agent, None, place) as session:
            yield Session(session, self._callbacks)

    async def run(
        self,
        prompt: str,
        *,
        agent: str | None = None,
        cwd: str | Path | None = None,
        images: Sequence[Image] = (),
        **options: Unpack[Options],
    ) -> Task:
        """`Session.run` in a new session."""
        async with self.session(agent=agent, cwd=cwd) as session:
            return await session.run(prompt, images=images, **options)

    async def run_as(
        self,
        output: type[M],
        prompt: str,
        *,
        agent: str | None = None,
        cwd: str | Path | None = None,
        images: Sequence[Image] = (),
        **options: Unpack[Options],
    ) -> M:
        """`Session.run_as` in a new session."""
        async with self.session(agent=agent, cwd=cwd) as session:
            return await session.run_as(output, prompt, images=images, **options)

    async def resume(self, task_id: str, *, answer: str | None = None, **options: Unpack[Options]) -> Task:
        """Carry a task on from its stored messages. `answer` is for one that is waiting."""
        with self._callbacks.answering() as asker:
            return await self._inner.resume(task_id, turn_options(options), asker=asker, answer=answer)

    async def task(self, task_id: str) -> Task:
        return await self._inner.tasks.get(task_id)

    async def sessions(self, *, limit: int = 50, offset: int = 0) -> Sequence[SessionInfo]:
        """The most recently used first."""
        return await self._inner.sessions.list(limit, offset)

    async def messages(self, session_id: str) -> Sequence[Message]:
        """It needs no provider, and works while another process is running the session."""
        return await self._inner.sessions.messages(session_id)

    async def diff(self, session_id: str, *, whole: bool = False) -> Changes:
        """What the last turn that changed files did to them, or the `whole` session."""
        return await self._inner.files.diff(session_id, whole=whole)

    async def undo(self, session_id: str, *, force: bool = False) -> Changes:
        """Take that turn's changes back, and return what this wrote.

        Raises `Conflict`, with no file changed, if later changes are in the way. `force` overwrites those.
        """
        return await self._inner.files.undo(session_id, force=force)

    async def redo(self, session_id: str, *, force: bool = False) -> Changes:
        """Take back the last undo."""
        return await self._inner.files.redo(session_id, force=force)

    async def rewind(
        self, session_id: str, to: int | None = None, what: Rewind = "conversation", *, force: bool = False
    ) -> Changes:
        """Take back the turns after message `to`, or else the last: their messages, their files or both."""
        if what not in get_args(Rewind):
            raise UsageError(f"what must be one of {', '.join(get_args(Rewind))}.")
        return (await self._inner.files.rewind(session_id, to, what, force=force)).changes

    async def task_diff(self, task_id: str, racer: str | None = None) -> Changes:
        """What one turn changed, or one of its racers."""
        return await self._inner.files.task_diff(task_id, racer)

    async def pick(self, task_id: str, racer: str, *, force: bool = False) -> Changes:
        """Take a racer's changes and messages, in place of any that were taken before."""
        return await self._inner.races.pick(task_id, racer, force=force)


@asynccontextmanager
async def open_runtime(
    cwd: str | Path | None = None,
    *,
    settings_file: str | Path | None = None,
    trust: bool = False,
    tools: Sequence[Callable[..., Any]] = (),
    on_approval: OnApproval | None = None,
    on_question: OnQuestion | None = None,
) -> AsyncIterator[Runtime]:
    """Load the settings for a folder, as the `veil` command does. It runs on asyncio.

    `tools` are typed functions for every agent. They need no approval, though rules and hooks apply.
    Without `on_approval`, a call that needs approval is denied. Leaving the block ends every process that
    Veil started. Raises `SettingsError` and `StoreError`.
    """
    async with app.open_runtime(cwd, settings_file, trust, list(map(from_function, tools))) as inner:
        yield Runtime(inner, CallbackAsker(on_approval, on_question))
