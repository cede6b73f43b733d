"""One run on a process: from the prompt to the last checkpoint."""

from collections.abc import Sequence
from dataclasses import replace

import anyio
from anyio.abc import TaskGroup

from veil.core.engine import Stop, Turn
from veil.core.errors import EngineError
from veil.core.events import Bound, Compacted, EngineEvent, QuotaReported, Said, Used
from veil.core.messages import JsonObject, Notice, ToolResult
from veil.core.transcript import quote
from veil.core.usage import Usage
from veil.settings.providers import ClaudeProvider
from veil_engines import prices
from veil_engines.child import Watchdog
from veil_engines.claude import sessions, transcript
from veil_engines.claude.account import Billing, pays_by_token
from veil_engines.claude.calls import ClaudeCalls
from veil_engines.claude.inbox import CliRequest
from veil_engines.claude.process import ClaudeProcess
from veil_engines.claude.reader import (
    FrameReader,
    ModelStep,
    Read,
    SelfCompaction,
    TurnResult,
)


class ClaudeRun:
    def __init__(
        self,
        turn: Turn,
        process: ClaudeProcess,
        settings: ClaudeProvider,
        billing: Billing,
        *,
        resumed: bool = False,
        repair: Notice | None = None,
    ) -> None:
        """`repair` is said, and the transcript kept, if the API takes the first request."""
        self.checkpoint: Bound | None = None
        """Set if the CLI finished the turn itself, and so can take another."""
        self.steps = 0
        self._turn, self._process, self._settings, self._billing = turn, process, settings, billing
        self._repair, self._prompted = repair, False
        self._watchdog = Watchdog(settings.idle_timeout)
        self._reader = FrameReader(process.binary, process.tools, resumed=resumed)
        self._calls = ClaudeCalls(turn, process, self._watchdog)
        self._held = Said(())
        self._last: Used | None = None
        self._estimate = 0.0

    async def complete(self, prompt: Sequence[JsonObject]) -> Stop:
        """Failures leave in an exception group. The caller must then stop the CLI."""
        with self._watchdog.watching():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._process.follow_stderr)
                tasks.start_soon(self._begin, list(prompt))
                try:
                    stop = await self._follow(tasks)
                except EngineError:
                    with self._watchdog.paused():
                        await self._keep_results(wait=self._process.alive)
                    raise
                tasks.cancel_scope.cancel()
        return stop

    async def _begin(self, prompt: list[JsonObject]) -> None:
        process, billing, expected = self._process, self._billing, self._billing.metered
        first = process.account is None
        billing.by_token = pays_by_token(await process.connect())
        with self._watchdog.paused():
            if first and process.access.passed_over and not billing.by_token:
                await self._turn.emit(Notice("warning", process.access.warning))
            if billing.metered and not expected:
                # The runtime took this for a subscription, so it has not yet checked the daily cap.
                await self._turn.emit(Used(Usage(), steps=0))
                for message in await self._turn.steering():
                    prompt += transcript.content(message, process.tools)
        self._prompted = bool(prompt)
        await process.send(prompt)

    async def _follow(self, tasks: TaskGroup) -> Stop:
        while (item := await self._process.inbox.take()) is not None:
            if isinstance(item, CliRequest):
                tasks.start_soon(self._calls.answer, item)
                continue
            match item:
                case {"type": "keep_alive"} | {"event": {"type": "ping"}}:
                    continue  # no sign that the model is at work
            with self._watchdog.paused():
                for event in self._reader.read(item):
                    if stop := await self._handle(event):
                        return stop
        raise await self._process.death()

    async def _handle(self, event: Read) -> Stop | None:
        match event:
            case ModelStep():
                await self._step(event)
                return event.stop
            case ToolResult():
                await self._calls.observe(event)
            case QuotaReported():
                await self._plan(event)
            case SelfCompaction():
                await self._compacted(event)
            case TurnResult():
                await self._finish(event)
                return "done"
            case _:
                await self._turn.emit(event)
        return None

    async def _step(self, step: ModelStep) -> None:
        if self._repair and not self.steps:
            await self._turn.emit(self._repair)
            await self._keep(None if self._prompted else self._process.journal.at_start())
        await self._keep_results(wait=False)
        self.steps += 1
        self._held = Said(self._held.parts + step.said.parts, step.said.opaque)
        said = self._release() if step.calls or step.stop else []
        self._last = self._used(step.usage, step.model)
        await self._turn.emit(*said, self._last)
        self._calls.committed(step.calls)

    def _used(self, tokens: Usage, model: str | None) -> Used:
        """The CLI states a cost only at the end, which is too late for a limit."""
        usage = prices.priced(tokens, model, self._settings)
        self._estimate += usage.cost_usd or 0
        return Used(usage, model, self._billing.metered, context_window=self._process.context_window)

    def _release(self) -> list[EngineEvent]:
        said, self._held = self._held, Said(())
        return [said] if said.parts else []

    async def _keep(self, checkpoint: Bound | None) -> None:
        if checkpoint and not self._turn.brief.ephemeral:
            await self._turn.emit(checkpoint)

    async def _keep_results(self, *, wait: bool) -> None:
        """A checkpoint between two steps. One that is missed costs only some of the prompt cache."""
        if answered := self._calls.take_answered():
            await self._keep(await self._process.journal.after_results(answered, wait=wait))

    async def _plan(self, report: QuotaReported) -> None:
        """It follows the step whose reply told of it, so that step may have to be booked again."""
        self._billing.paid_until = report.paid_until
        await self._turn.emit(report)
        if self._last and self._last.metered != self._billing.metered:
            last, self._last = self._last, replace(self._last, metered=self._billing.metered)
            if cost := last.usage.cost_usd:
                await self._turn.emit(
                    replace(last, usage=Usage(cost_usd=-cost), steps=0),
                    replace(self._last, usage=Usage(cost_usd=cost), steps=0),
                )

    async def _compacted(self, compaction: SelfCompaction) -> None:
        """No later frame is read until this is stored, so that the summary is never paid for twice."""
        journal = self._process.journal
        self._calls.take_answered()
        # The CLI does not say what the summary took, before the end of the turn.
        cached = min(self._last.usage.input_tokens, compaction.tokens) if self._last else 0
        used = self._used(Usage(compaction.tokens, len(compaction.summary) // 4, cached), compaction.model)
        cost = Usage(cost_usd=used.usage.cost_usd, estimated=used.usage.estimated)
        events: list[EngineEvent] = [replace(used, usage=cost, steps=0)]
        if compaction.is_partial:
            await self._turn.emit(*events)
            raise EngineError("overflow", "The conversation is too long for Claude to summarise all of it.")
        size = f" at {compaction.tokens:,} tokens" if compaction.tokens else ""
        events.append(Notice("compaction", f"Claude Code compacted the conversation{size}."))
        in_step = not (self._turn.brief.ephemeral or self._held.parts)
        if in_step and (checkpoint := await journal.after_compaction(compaction.boundary)):
            # The summary leaves out the latest messages, which the CLI keeps as they are.
            latest = [entry for entry in journal.entries if entry.get("uuid") in compaction.preserved]
            since = quote(sessions.as_messages(latest, "", {}))
            text = f"{compaction.summary}\n\nAfter that:\n\n{since}" if since else compaction.summary
            events += [Compacted(text), checkpoint]
        await self._turn.emit(*events)

    async def _finish(self, result: TurnResult) -> None:
        process, events = self._process, self._release()
        process.context_window = window = result.context_window
        # The CLI's figure also covers searches and the longer-lived cache. The user's prices outrank it.
        stated = None if self._settings.prices else result.cost_usd
        cost = Usage(cost_usd=None if stated is None else stated - self._estimate)
        events.append(Used(cost, metered=self._billing.metered, steps=0, context_window=window))
        if not self._turn.brief.ephemeral and (checkpoint := process.journal.at_end()):
            self.checkpoint = checkpoint
            events.append(checkpoint)
        await self._turn.emit(*events)
