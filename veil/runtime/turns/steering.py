"""Text that arrives while a turn runs, and waits for its next step."""

from collections.abc import Callable

from veil.core.messages import Message, user_message
from veil.runtime.conversation.ledger import Ledger


class Steering:
    def __init__(self, ledger: Ledger, redact: Callable[[str], str]) -> None:
        self.open = True
        self._ledger, self._redact = ledger, redact
        self._waiting: list[Message] = []
        self._mail = False

    @property
    def wants_answer(self) -> bool:
        """Silent messages are stored, but never keep a turn going."""
        return self._mail or any(not message.automatic for message in self._waiting)

    def add(self, text: str, *, silent: bool = False) -> bool:
        """False if the turn is ending."""
        if self.open:
            self._waiting.append(user_message(self._redact(text), automatic=silent))
        return self.open

    def ring(self) -> None:
        """Another process has left text in the session's inbox."""
        self._mail = True

    async def deliver(self) -> list[Message]:
        """Store what waits, as user messages."""
        waiting, self._waiting = self._waiting, []
        delivered = await self._ledger.commit(*waiting) if waiting else []
        if self._mail:
            self._mail = False
            delivered += await self._ledger.collect_mail(self._redact)
        return delivered
