"""Stored sessions: reading, searching and reshaping them without running a turn."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from veil.core.errors import NotFound, UsageError
from veil.core.history import prompts, turn_start, with_results
from veil.core.messages import Message
from veil.core.sessions import Branch, Match, SessionInfo, SessionRecord, new_id
from veil.core.tasks import check_prompt
from veil.runtime.host import Host
from veil.runtime.supervisor import Supervisor
from veil.runtime.workspace import undo
from veil.store import inbox, messages, search, sessions
from veil.store.database import write


class StoredSessions:
    """Each `session_id` may be the start of an id. An unknown one raises `NotFound`."""

    def __init__(self, host: Host, supervisor: Supervisor, home: Path) -> None:
        self._home = home
        self._host, self._database, self._supervisor = host, host.database, supervisor

    async def get(self, session_id: str) -> SessionInfo:
        return await self._database.quick(sessions.get, session_id)

    async def list(
        self, limit: int | None = 50, offset: int = 0, cwd: str | None = None, *, top_level: bool = False
    ) -> Sequence[SessionInfo]:
        """The most recently used first. `top_level` leaves out those of sub-agents and schedules."""
        return await self._database.run(
            sessions.page, limit=limit, offset=offset, cwd=cwd, top_level=top_level
        )

    async def latest(self, cwd: str) -> SessionInfo:
        """The one that `--continue` means: the user's last in this folder."""
        if found := await self._database.run(sessions.page, limit=1, cwd=cwd, top_level=True):
            return found[0]
        raise NotFound("There is no session in this folder to continue. `veil sessions list` shows them all.")

    async def search(self, text: str, limit: int = 50) -> Sequence[Match]:
        return await self._database.run(search.search, text, limit)

    async def messages(
        self,
        session_id: str,
        after: int = 0,
        limit: int | None = None,
        before: int | None = None,
        *,
        last: bool = False,
    ) -> Sequence[Message]:
        """The oldest first. `limit` keeps the first ones or, with `last`, the last."""
        id = (await self.get(session_id)).session_id
        return await self._database.run(messages.read, id, after, limit, before, last)

    async def record(self, session_id: str) -> SessionRecord:
        return await self._database.run(sessions.record, session_id)

    async def tree(self, session_id: str) -> Branch:
        return await self._database.run(sessions.tree, await self.get(session_id))

    async def add(self, info: SessionInfo, history: Sequence[Message]) -> SessionInfo:
        """Store a conversation that took place elsewhere, as a new session."""
        if any(a >= b for a, b in pairwise([0, *(message.seq for message in history)])):
            history = [replace(message, seq=seq) for seq, message in enumerate(history, 1)]
        last = next((message for message in reversed(history) if message.role == "assistant"), None)
        info = replace(info, session_id=new_id(), task_id=None, parent_id=None, rewinds=0)
        info = replace(info, provider=last.provider if last else None, model=last.model if last else None)
        return await self._database.run(sessions.create, info, history)

    async def with_origin(self, origin: str) -> SessionInfo | None:
        return next(iter(await self._database.run(sessions.page, limit=1, origin=origin)), None)

    async def fork(self, session_id: str, at: int | None = None) -> SessionInfo:
        """A new session with the messages up to number `at`, and the results of their calls."""
        record = await self.record(session_id)
        end = record.last_seq if at is None else _cut(record.messages, at)
        info = replace(await self.get(record.session_id), origin=record.session_id)
        info = replace(info, mode="task" if info.mode in ("subagent", "daemon") else info.mode)
        return await self.add(info, [message for message in record.messages if message.seq <= end])

    async def rewind(self, session_id: str, to: int | None = None) -> SessionInfo:
        """Take back what came after message `to`, or else the last turn. Files stay as they are."""
        id = (await self.get(session_id)).session_id
        async with self._host.leases.hold(id):
            await self.cut(id, rewind_point(await self.messages(id), to))
        return await self.get(id)

    async def cut(self, id: str, end: int) -> None:
        """`rewind` to a `rewind_point`, for the holder of the lease."""
        await self._database.run(
            messages.append, id, self._host.holder.id, (), [write(sessions.rewind, id, end)]
        )

    async def reset(self, session_id: str) -> SessionInfo:
        """Take back every message. The session keeps its id, title and agent."""
        return await self.rewind(session_id, 0)

    async def rename(self, session_id: str, title: str) -> SessionInfo:
        if not 0 < len(title := " ".join(title.split())) <= 200:
            raise UsageError("Give a title of 1 to 200 characters.")
        info = await self.get(session_id)
        await self._database.run(sessions.rename, info.session_id, title)
        return replace(info, title=title)

    async def delete(self, session_id: str) -> SessionInfo:
        """With its messages, tasks, snapshots, racers and reviews. What it cost stays in the usage report."""
        info = await self.get(session_id)
        async with self._host.leases.hold(info.session_id):
            for child in await self._database.run(sessions.page, limit=None, parent_id=info.session_id):
                if (child.origin or "").startswith(("race:", "review:")):  # these hold copies of it
                    await self.delete(child.session_id)
            await undo.forget(self._host.children, self._home, [info.session_id])
            await self._database.run(sessions.remove, info.session_id)
        return info

    async def post(self, session_id: str, text: str) -> None:
        """Leave a user message for the session's next step, whichever process runs it. It starts no turn."""
        check_prompt(text)
        id = (await self.get(session_id)).session_id
        await self._database.run(inbox.post, id, text)
        if (handle := self._supervisor.get(id)) and handle.turn:
            handle.turn.state.check_inbox()


def rewind_point(history: Sequence[Message], to: int | None) -> int:
    """The last message that stays: `to` with the results of its calls, or else that before the last turn."""
    if to is not None:
        return _cut(history, to)
    if not prompts(history):
        raise UsageError("The session has no turn to take back.")
    return turn_start(history, prompts(history)[-1]) - 1


def _cut(history: Sequence[Message], seq: int) -> int:
    last = history[-1].seq if history else 0
    if not 0 <= seq <= last:
        raise UsageError(f"There is no message {seq}: the last is {last}. `veil sessions show` numbers them.")
    return with_results(history, seq)
