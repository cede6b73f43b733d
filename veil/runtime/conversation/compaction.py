"""Keeps each model's view of the conversation within its window. The originals stay in the store."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from veil.core.engine import Brief, Capabilities
from veil.core.errors import EngineError
from veil.core.history import Audience, History, unanswered
from veil.core.messages import Image, Message, Notice, Summary, ToolResult
from veil.core.tokens import text_tokens, tokens
from veil.core.trimming import Room, Trim, TrimPlan, TrimPlanner
from veil.gate.hooks import Hooks
from veil.runtime import routing
from veil.runtime.conversation.log import Log
from veil.runtime.conversation.summaries import SummaryJob, SummaryMeter
from veil.runtime.conversation.window import ContextWindow
from veil.runtime.routing import Route
from veil.settings.loading import Configuration
from veil.settings.sections import Compaction
from veil.store import cooldowns
from veil.store.usage import Payer

_CANNOT_SUMMARISE = "unsupported", "rejected", "overflow"
"""A provider that fails so at a summary may still do the turn."""


def audience_of(route: Route, capabilities: Capabilities) -> Audience:
    images = capabilities.images if route.settings.images is None else route.settings.images
    return Audience(route.provider, route.model, images, summaries=not capabilities.owns_compaction)


class ModelContext:
    """One model's window, and what fills it."""

    def __init__(
        self, log: Log, route: Route, audience: Audience, window: ContextWindow, brief: Brief
    ) -> None:
        self.route, self.audience, self.window = route, audience, window
        self.can_reread = any(tool.name == "history_read" for tool in brief.tools)
        tools = [(tool.name, tool.description, tool.parameters) for tool in brief.tools]
        self.frame = text_tokens(brief.system_prompt) + text_tokens(json.dumps(tools, ensure_ascii=False))
        """The prompt and the tools, which no summary makes smaller."""
        self._log = log

    @property
    def history(self) -> History:
        return self._log.history(self.audience)

    def estimate(self) -> int:
        return self.history.estimate(self._log.messages)

    def size(self) -> int:
        """Of the next request: the provider's last count, and an estimate of what came after it."""
        estimate = self.frame + self.estimate()
        return max(estimate + self.history.surplus, estimate // 2)  # some servers count too little

    def counted(self, count: int) -> None:
        """The provider's figure for the latest reply and all before it."""
        view = self._log.view(self.audience)
        end = next((index for index in range(len(view), 0, -1) if view[index - 1].role == "assistant"), 0)
        self.history.surplus = count - self.frame - self.estimate() + tokens(view[end:])

    async def refused(self, stated: int | None) -> None:
        """The provider found the request too long. With images, that may be for its bytes."""
        view = self._log.view(self.audience)
        images = any(
            isinstance(p, Image) or (isinstance(p, ToolResult) and p.images) for m in view for p in m.parts
        )
        if stated or not images:
            await self.window.refused(self.size(), stated)

    def summarised(self, text: str) -> list[Message]:
        """The note for a summary that the engine has made for itself, of all that is stored."""
        stored = [message for message in self._log.messages if message.role != "note"]
        if not text.strip() or not stored or unanswered(stored):
            return []
        trim = Trim(summary := Summary(text, stored[-1].seq))
        return [Message("note", (summary,), self.route.provider, self.route.model, trim.stored())]


@dataclass(slots=True)
class Compactor:
    config: Configuration
    log: Log
    settings: Compaction
    hooks: Hooks
    payer: Payer
    chain: Sequence[Route]
    meter: SummaryMeter | None = None
    pieces: int = 0
    """How many pieces of summaries have been written."""
    _unable: set[str] = field(default_factory=set)
    """The routes for which nobody could write a summary. They go on until their provider refuses."""

    async def fit(self, context: ModelContext, unseen: int | None = None) -> bool:
        """Before a request. Returns whether the view has changed. Raises `EngineError`.

        `unseen` is for an engine that keeps its own session within the window: the tokens that it is about
        to get. While those fit above the threshold, it is left to itself.
        """
        window, size = context.window.tokens, context.size()
        if not window or not context.audience.summaries:
            return False
        grown = window > (context.history.trim.window or window) * 1.1
        limit = window * self.settings.at_percent / 100
        if not grown and (
            size <= limit or (unseen is not None and unseen <= max(window - limit, window / 10))
        ):
            return False
        room = self._room(context, window)
        if room.most <= 0 or context.route.key in self._unable:
            return False
        try:
            return await self._trim(context, room, anew=grown)
        except EngineError as error:
            if error.kind not in _CANNOT_SUMMARISE:
                raise
            self._unable.add(context.route.key)
            return False

    async def shrink(self, context: ModelContext) -> bool:
        """After an overflow, which shows that the sizes were wrong. False if nothing more can go."""
        if not context.audience.summaries:
            return False
        room, less = self._room(context, context.window.tokens), context.estimate() * 0.7
        if room.most <= 0:
            return False
        return await self._trim(
            context, replace(room, limit=min(room.limit, less), most=min(room.most, less))
        )

    async def compact(self, route: Route, audience: Audience, window: int | None) -> bool:
        """Summarise all of the conversation, for every model. False if there is nothing to summarise."""
        history = self.log.history(audience)
        view = history.view(self.log.messages)
        while view and view[-1].role == "user" and view[-1].seq > history.trim.through:
            view.pop()  # what the user has just written is never paraphrased
        through = max((message.seq for message in view), default=0)
        if through <= (history.shared.through if history.shared else 0):
            return False
        if (await self.hooks.fire("PreCompact", "manual", trigger="manual")).blocked:
            return False
        summary = await self._summarise(route, audience, through, window)
        await self.log.commit(Message("note", (summary,)))
        return True

    def _room(self, context: ModelContext, window: int | None) -> Room:
        keep = 1 - self.settings.oldest_percent / 100
        if window is None:
            return Room(float("inf"), float("inf"), keep, None, context.can_reread)
        usable = window * (context.frame + context.estimate()) / max(context.size(), 1)  # in estimated tokens
        limit = usable * self.settings.at_percent / 100 - context.frame
        most = max(usable * 0.95 - context.frame, limit)
        return Room(max(limit, most / 2), most, keep, window, context.can_reread)

    async def _trim(self, context: ModelContext, room: Room, anew: bool = False) -> bool:
        route, before = context.route, context.history.trim
        plan = self._plan(context, room, context.history.shared if anew else before.summary)
        trim, notes = plan.trim, list[Message]()
        adds = (trim.through, trim.cleared) > (before.through, before.cleared)
        if not (plan.summarise or adds or (anew and replace(trim, window=before.window) != before)):
            return False
        if (plan.summarise or adds) and (await self.hooks.fire("PreCompact", "auto", trigger="auto")).blocked:
            return False
        if plan.summarise:
            try:
                summary = await self._summarise(route, context.audience, plan.summarise, room.window)
            except EngineError as error:
                if error.kind == "unsupported":  # let the provider try, or report the overflow itself
                    return False
                raise
            trim, notes = replace(trim, summary=summary), [Message("note", (summary,), route.provider)]
        why = f", to fit its window of {room.window:,} tokens" if room.window else ""
        gets = f"goes on with {trim.describe()}{why}" if trim.describe() else "gets the whole history again"
        notice = Notice("compaction", f"{route.provider} {gets}.")
        await self.log.commit(*notes, Message("note", (notice,), route.provider, route.model, trim.stored()))
        return True

    def _plan(self, context: ModelContext, room: Room, base: Summary | None) -> TrimPlan:
        after = base.through if base else 0
        later = [summary for through, summary in context.history.summaries.items() if through > after]
        view = self._originals(context.audience, after)
        return TrimPlanner(self.log.messages, view, base, later, room).plan()

    def _originals(self, audience: Audience, after: int) -> list[Message]:
        stored = [message for message in self.log.messages if message.seq > after]
        return [m for m in History(replace(audience, summaries=False)).view(stored) if m.seq]

    async def _summarise(self, route: Route, audience: Audience, through: int, window: int | None) -> Summary:
        """Goes on from the stored summary that reaches furthest, whichever model that was for."""
        stored = self.log.history(audience).summaries
        earlier = stored.get(max((end for end in stored if end <= through), default=-1))
        part = [m for m in self._originals(audience, earlier.through if earlier else 0) if m.seq <= through]
        self.log.publish(Notice("status", f"Compacting {len(part)} messages."))
        prompt = self.settings.prompt
        job = SummaryJob(self.config, self.log, self.payer, self.meter, prompt, earlier, part, window)
        try:
            return await self._write(job, route)
        finally:
            self.pieces += job.pieces

    async def _write(self, job: SummaryJob, route: Route) -> Summary:
        """By the model that is set for summaries, else by `route`, else by the rest of the chain.

        In a turn, a failure of `route` itself is failover's to retry. The next provider may need no summary.
        """
        cooling = await self.log.host.database.quick(cooldowns.active)
        others = [other for other in self.chain if other.key != route.key and other.key not in cooling]
        errors: list[EngineError] = []
        for writer in (*self._chosen_writer(route), route, *others):
            has_turn = writer is route and self.meter is not None
            if self.meter and not has_turn and await self.meter.reserve(writer):
                continue
            try:
                return await job.finish(writer, 0 if has_turn else writer.settings.max_retries)
            except EngineError as error:
                if has_turn and error.kind not in _CANNOT_SUMMARISE:
                    raise
                if writer is route:
                    errors.append(error)
                if error.kind != "unsupported":
                    self.log.warn(self.config.redactor()(f"{writer.provider} wrote no summary. {error}"))
        raise errors[0]

    def _chosen_writer(self, route: Route) -> list[Route]:
        if not (spelling := self.settings.model):
            return []
        name, _, model = spelling.partition("/")
        if name not in self.config.settings.providers:
            name, model = route.provider, spelling
        return [routing.resolve(self.config, name, model)]
