"""The other end: what the editor can do, and the updates that wait to go to it in order."""

import math

import anyio
from acp import schema
from acp.agent.connection import AgentSideConnection

Update = (
    schema.UserMessageChunk
    | schema.AgentMessageChunk
    | schema.AgentThoughtChunk
    | schema.ToolCallStart
    | schema.ToolCallProgress
    | schema.AgentPlanUpdate
    | schema.UsageUpdate
    | schema.SessionInfoUpdate
    | schema.SessionUpdateNotice
    | schema.CurrentModeUpdate
    | schema.ConfigOptionUpdate
    | schema.AvailableCommandsUpdate
)


class EditorConnection:
    def __init__(self, connection: AgentSideConnection) -> None:
        self.connection = connection
        self.capabilities = schema.ClientCapabilities()
        self._post, self._posted = anyio.create_memory_object_stream[tuple[str, Update] | anyio.Event](
            math.inf
        )

    @property
    def shows_forms(self) -> bool:
        return self.capabilities.elicitation is not None and self.capabilities.elicitation.form is not None

    @property
    def shows_notices(self) -> bool:
        return self.capabilities.session is not None and self.capabilities.session.notices is not None

    def post(self, session_id: str, update: Update) -> None:
        """Never waits, so a listener may call it."""
        self._post.send_nowait((session_id, update))

    async def flush(self) -> None:
        """Wait until all that was posted is sent. A request or a response must not overtake it."""
        self._post.send_nowait(sent := anyio.Event())
        await sent.wait()

    async def deliver(self) -> None:
        """Run until cancelled."""
        async for item in self._posted:
            if isinstance(item, anyio.Event):
                item.set()
                continue
            try:
                await self.connection.session_update(*item)
            except ConnectionError:  # the editor has gone, and all is about to end
                continue
