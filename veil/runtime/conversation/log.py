"""A session's messages in memory, and the one way to add to them: commit, then publish."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from veil.core.errors import CommitInDoubt
from veil.core.events import Event, Recorded
from veil.core.history import Audience, History
from veil.core.messages import Image, Message, Notice, user_message
from veil.core.sessions import SessionInfo
from veil.runtime.events import Published
from veil.runtime.host import Host
from veil.store import messages, sessions
from veil.store.database import Write


class Log:
    def __init__(self, host: Host, info: SessionInfo) -> None:
        self.host, self.info = host, info
        self.messages: list[Message] = []
        self.task_id: str | None = None
        """The turn that new messages and events belong to."""
        self._histories: dict[Audience, History] = {}
        self._doubt: CommitInDoubt | None = None

    @property
    def session_id(self) -> str:
        return self.info.session_id

    @property
    def last_seq(self) -> int:
        return self.messages[-1].seq if self.messages else 0

    def history(self, audience: Audience) -> History:
        if audience not in self._histories:
            self._histories[audience] = History(audience)
        self._histories[audience].read_notes(self.messages)
        return self._histories[audience]

    def view(self, audience: Audience) -> list[Message]:
        return self.history(audience).view(self.messages)

    def answer(self) -> str | None:
        """The model's last word, if the conversation ends with a whole one."""
        texts: list[str] = []
        for message in reversed(self.messages):
            if message.role == "note":
                continue
            if message.role != "assistant" or message.partial or message.calls:
                break
            texts.insert(0, message.text)
        return "\n\n".join(text for text in texts if text.strip()) or None

    async def refresh(self) -> None:
        """Catch up with what other processes have written."""
        info, new = await self.host.database.quick(sessions.get, self.session_id), list[Message]()
        if info.rewinds != self.info.rewinds or info.last_seq > self.last_seq:
            info, new = await self.host.database.run(sessions.changes, self.info, self.last_seq)
        if info.rewinds != self.info.rewinds:
            self.messages, self._histories = [], {}
        self.info = replace(info, agent=self.info.agent, mode=self.info.mode)  # as this process opened it
        self.messages += [message for message in new if message.seq > self.last_seq]
        self._doubt = None

    async def commit(self, *new: Message, also: Sequence[Write] = ()) -> list[Message]:
        """Store messages and do `also` in one transaction, if this process still has the lease."""
        own = [replace(message, task_id=self.task_id) for message in new]
        database, holder = self.host.database, self.host.holder.id
        with self._writing():
            return self._announce(await database.quick(messages.append, self.session_id, holder, own, also))

    async def collect_inbox(self, redact: Callable[[str], str]) -> list[Message]:
        """Turn what other processes have left for the session into user messages."""

        def as_message(text: str, *images: Image) -> Message:
            return replace(user_message(redact(text), *images), task_id=self.task_id)

        database, holder = self.host.database, self.host.holder.id
        with self._writing():
            return self._announce(
                await database.quick(messages.append_inbox, self.session_id, holder, as_message)
            )

    def publish(self, event: Event) -> None:
        self.host.events.publish(Published(self.session_id, self.task_id, self.last_seq, event))

    def warn(self, text: str) -> None:
        self.publish(Notice("warning", text))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Nothing follows a write that may have been stored unseen. The turn ends as if it were killed."""
        if self._doubt is not None:
            raise CommitInDoubt(str(self._doubt))
        try:
            yield
        except CommitInDoubt as doubt:
            self._doubt = doubt
            raise

    def _announce(self, stored: list[Message]) -> list[Message]:
        self.messages += stored
        for message in stored:
            self.publish(Recorded(message))
        return stored
