"""What belongs to a turn, and so stays the same whichever provider carries it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import Connection

from veil.core.messages import Message
from veil.core.tasks import Order, PermissionMode, Task
from veil.core.tools import ToolSpec
from veil.gate.hooks import Hooks
from veil.gate.pipeline import Gate
from veil.runtime.conversation.compaction import Compactor
from veil.runtime.conversation.ledger import Ledger, Write
from veil.runtime.host import Host
from veil.runtime.router import Route
from veil.runtime.slots import Slot
from veil.runtime.turns.limits import Meter
from veil.runtime.turns.nudges import Progress
from veil.runtime.turns.steering import Steering
from veil.runtime.turns.structured import Answer
from veil.runtime.turns.warm import WarmEngines
from veil.settings.agent import Agent
from veil.store import tasks
from veil.store.usage import Payer
from veil.tools.toolbox import Toolbox


@dataclass(slots=True, kw_only=True)
class TurnState:
    task: Task
    order: Order
    agent: Agent
    permission_mode: PermissionMode
    chain: list[Route]
    system_prompt: str
    answer: Answer | None
    """The form that the answer must have, if any."""

    host: Host
    ledger: Ledger
    engines: WarmEngines
    toolbox: Toolbox
    gate: Gate
    hooks: Hooks
    redact: Callable[[str], str]
    meter: Meter
    payer: Payer
    progress: Progress
    steering: Steering
    compactor: Compactor
    slot: Slot = field(default_factory=Slot)

    def tools(self) -> tuple[ToolSpec, ...]:
        return self.gate.offer(self.toolbox.offered(self.ledger.messages))

    def change(self, **changes: Any) -> None:
        self.task = replace(self.task, updated_at=time.time(), **changes)

    async def save(self, *messages: Message, also: Write | None = None) -> None:
        """Store the task as it stands, together with these."""
        task = self.task

        def write(connection: Connection) -> None:
            tasks.save(connection, task)
            if also is not None:
                also(connection)

        await self.ledger.commit(*messages, also=write)
