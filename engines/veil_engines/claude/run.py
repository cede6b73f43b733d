"""One run on a link: from the prompt to the checkpoint."""

from collections.abc import Sequence
from dataclasses import replace

import anyio
from anyio.abc import TaskGroup

from veil.core.engine import Stop, Turn
from veil.core.events import Bound, EngineEvent, Said, Used
from veil.core.messages import JsonObject, ToolResult
from veil.core.usage import Usage
from veil.settings.providers import ClaudeProvider
from veil_engines import prices
from veil_engines.child import Watchdog
from veil_engines.claude import transcript
from veil_engines.claude.calls import Calls
from veil_engines.claude.inbox import Request
from veil_engines.claude.link import Link
from veil_engines.claude.reader import Ended, Read, Reader, Step


class Run:
    def __init__(
        self, turn: Turn, link: Link, settings: ClaudeProvider, added: Sequence[JsonObject], *, resumed: bool
    ) -> None:
        """`added` are the entries in the link's transcript that the journal still lacks."""
        self.checkpoint: Bound | None = None
        """Set if the CLI finished the turn itself, and so can take another."""
        self._turn, self._link, self._settings, self._added = turn, link, settings, added
        self._watchdog = Watchdog(settings.idle_timeout)
        self._reader = Reader(link.binary, resumed=resumed)
        self._calls = Calls(turn, link, self._watchdog)
        self._held = Said(())
        self._estimate = 0.0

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
                await self._turn.emit(*said, self._used(event))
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

    def _used(self, step: Step) -> Used:
        """The CLI states a cost only at the end, which is too late for a limit."""
        cost = prices.cost(step.usage, step.model, self._settings)
        self._estimate += cost or 0
        usage = replace(step.usage, cost_usd=cost)
        return Used(usage, step.model, self._link.metered, context_window=self._link.context_window)

    def _release(self) -> list[EngineEvent]:
        said, self._held = self._held, Said(())
        return [said] if said.parts else []

    async def _finish(self, ended: Ended) -> None:
        link, events = self._link, self._release()
        link.context_window = ended.context_window
        # The CLI's figure also covers cache writes, compaction and searches. The user's prices outrank it.
        stated = None if self._settings.prices else ended.cost_usd
        cost = Usage(cost_usd=None if stated is None else stated - self._estimate)
        events.append(Used(cost, metered=link.metered, steps=0, context_window=ended.context_window))
        # With no entries from the CLI, a checkpoint would lack this very turn.
        if not self._turn.brief.ephemeral and (tip := transcript.tip(ended.entries)):
            self.checkpoint = Bound(link.session_id, {"tip": tip}, (*self._added, *ended.entries))
            events.append(self.checkpoint)
        await self._turn.emit(*events)
