"""A session's messages in memory, and the one way to add to them: commit, then publish."""

from collections.abc import Callable
from dataclasses import replace

from sqlalchemy import Connection

from veil.core.events import Event, Listener, Recorded
from veil.core.history import History, Reader
from veil.core.messages import Message, Notice, user_message
from veil.core.sessions import SessionInfo
from veil.runtime.host import Host
from veil.store import inbox, messages, sessions

Write = Callable[[Connection], object]


class Ledger:
    def __init__(self, host: Host, info: SessionInfo) -> None:
        self.info = info
        self.messages: list[Message] = []
        self.listeners: list[Listener] = []
        self._host = host
        self._histories: dict[Reader, History] = {}

    @property
    def session_id(self) -> str:
        return self.info.session_id

    @property
    def last_seq(self) -> int:
        return self.messages[-1].seq if self.messages else 0

    def view(self, reader: Reader) -> list[Message]:
        if reader not in self._histories:
            self._histories[reader] = History(reader)
        return self._histories[reader].view(self.messages)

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

        def read(connection: Connection) -> tuple[SessionInfo, list[Message]]:
            info = sessions.get(connection, self.session_id)
            after = self.last_seq if info.rewinds == self.info.rewinds else 0
            return info, messages.read(connection, self.session_id, after) if info.last_seq > after else []

        info, new = await self._host.database.run(read)
        if info.rewinds != self.info.rewinds:
            self.messages, self._histories = [], {}
        self.info = replace(info, agent=self.info.agent, mode=self.info.mode)  # as this process opened it
        self.messages += [message for message in new if message.seq > self.last_seq]

    async def commit(self, *new: Message, also: Write | None = None) -> list[Message]:
        """Store messages and do `also` in one transaction, if this process still has the lease."""

        def write(connection: Connection) -> list[Message]:
            stored = messages.append(connection, self.session_id, self._host.holder.id, new)
            if also is not None:
                also(connection)
            return stored

        return self._announce(await self._host.database.quick(write))

    async def collect_mail(self, clean: Callable[[str], str]) -> list[Message]:
        """Turn what waits in the session's inbox into user messages."""

        def write(connection: Connection) -> list[Message]:
            new = [user_message(clean(text)) for text in inbox.take(connection, self.session_id)]
            return messages.append(connection, self.session_id, self._host.holder.id, new)

        return self._announce(await self._host.database.quick(write))

    def publish(self, event: Event) -> None:
        for listener in tuple(self.listeners):
            listener(event)
        for follower in self._host.followers.get(self.session_id, ()):
            follower(event, self.last_seq)

    def warn(self, text: str) -> None:
        self.publish(Notice("warning", text))

    def _announce(self, stored: list[Message]) -> list[Message]:
        self.messages += stored
        for message in stored:
            self.publish(Recorded(message))
        return stored
