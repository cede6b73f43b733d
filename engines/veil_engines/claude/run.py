"""One run on a link: from the prompt to the checkpoint."""

from collections.abc import Sequence

import anyio
from anyio.abc import TaskGroup

from veil.core.engine import Stop, Turn
from veil.core.events import Bound, EngineEvent, Said, Used
from veil.core.messages import JsonObject, ToolResult
from veil.core.usage import Usage
from veil_engines.child import Watchdog
from veil_engines.claude import transcript
from veil_engines.claude.calls import Calls
from veil_engines.claude.inbox import Request
from veil_engines.claude.link import Link
from veil_engines.claude.reader import Ended, Read, Reader, Step


class Run:
    def __init__(
        self, turn: Turn, link: Link, idle_timeout: float, added: Sequence[JsonObject], *, resumed: bool
    ) -> None:
        """`added` are the entries in the link's transcript that the journal still lacks."""
        self.checkpoint: Bound | None = None
        """Set if the CLI finished the turn itself, and so can take another."""
        self._turn, self._link, self._added = turn, link, added
        self._watchdog = Watchdog(idle_timeout)
        self._reader = Reader(link.binary, resumed=resumed)
        self._calls = Calls(turn, link, self._watchdog)
        self._held = Said(())

    async def complete(self, prompt: Sequence[JsonObject]) -> Stop:
        """Failures leave in an exception group. The caller must then stop the CLI."""
        with self._watchdog.watching():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._link.follow_stderr)
                tasks.start_soon(self._link.send, prompt)
                stop = await self._follow(tasks)
                tasks.cancel_scope.cancel()
        return stop

    async def _follow(self, tasks: TaskGroup) -> Stop:
        while (item := await self._link.inbox.take()) is not None:
            if isinstance(item, Request):
                tasks.start_soon(self._calls.answer, item)
                continue
            match item:
                case {"type": "keep_alive"} | {"event": {"type": "ping"}}:
                    continue  # no sign that the model is at work
            with self._watchdog.paused():
                for event in self._reader.read(item):
                    if stop := await self._handle(event):
                        return stop
        raise await self._link.death()

    async def _handle(self, event: Read) -> Stop | None:
        match event:
            case Step():
                self._held = Said(self._held.parts + event.said.parts, event.said.opaque)
                said = self._release() if event.calls or event.stop else []
                link = self._link
                used = Used(event.usage, event.model, link.metered, context_window=link.context_window)
                await self._turn.emit(*said, used)
                self._calls.committed(event.calls)
                return event.stop
            case ToolResult():
                await self._calls.observe(event)
            case Ended():
                await self._finish(event)
                return "done"
            case _:
                await self._turn.emit(event)
        return None

    def _release(self) -> list[EngineEvent]:
        said, self._held = self._held, Said(())
        return [said] if said.parts else []

    async def _finish(self, ended: Ended) -> None:
        link, events = self._link, self._release()
        link.context_window = ended.context_window
        cost = Usage(cost_usd=ended.cost_usd)
        events.append(Used(cost, metered=link.metered, steps=0, context_window=ended.context_window))
        # With no entries from the CLI, a checkpoint would lack this very turn.
        if not self._turn.brief.ephemeral and (tip := transcript.tip(ended.entries)):
            self.checkpoint = Bound(link.session_id, {"tip": tip}, (*self._added, *ended.entries))
            events.append(self.checkpoint)
        await self._turn.emit(*events)
