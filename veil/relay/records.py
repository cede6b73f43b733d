"""What the relay needs of the runtime: who is next, and what they have yet to be told."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from anyio.to_thread import run_sync

from veil.core.errors import EngineError, NotFound, UsageError
from veil.core.history import Audience, History, left_out
from veil.core.messages import JsonObject, Message
from veil.core.native import Unguarded
from veil.core.tasks import PermissionMode, Place, TurnOptions
from veil.core.tokens import tokens
from veil.core.wording import call_line, count, one_line, result_line
from veil.gate.policy import Policy
from veil.runtime import routing
from veil.runtime.conversation.guidance import Guidance
from veil.runtime.routing import Route
from veil.runtime.runtime import Runtime
from veil.runtime.stored.linked import LinkedSessions
from veil.settings.loading import Configuration
from veil.store import cooldowns
from veil.store.links import Link
from veil_engines.uis import CLIS

_ROOM = 0.8
"""The share of a window that a history may take. The rest is for the CLI's prompt and tools."""
_STRANGER = Audience("")
"""A CLI's own UI has another prompt than its engine, so it cannot take back even its own reasoning."""


@dataclass(frozen=True, slots=True)
class Missed:
    """What a CLI must be given of a session."""

    messages: Sequence[Message]
    link: Link | None
    """The CLI's session that has the rest. None if a new one is needed."""
    last_seq: int


class Records:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.linked = LinkedSessions(runtime.host, runtime.config)

    def unstored(self, route: Route, external_id: str, start: JsonObject, cwd: str) -> Link:
        kind = route.settings.type
        return Link(provider=route.provider, type=kind, external_id=external_id, cwd=cwd, position=start)

    async def resumed(self, link: Link) -> tuple[Link, bool]:
        """The link of a session that a UI has opened, and whether more has been said elsewhere since."""
        link, _ = await self.linked.take_in(await self.linked.find(link.external_id) or link)
        if not link.session_id:
            return link, False
        await self.linked.catch_up(link.session_id)
        later = await self.runtime.sessions.messages(link.session_id, link.seen_seq)
        return link, not link.whole or any(message.role != "note" for message in later)

    async def latest(self) -> str:
        """The id of this folder's latest session, wherever it ran. Raises `NotFound`."""
        cwd = self.runtime.place.cwd
        own = await self.runtime.sessions.list(1, cwd=cwd, top_level=True)
        for route, session in await self.linked.recent(cwd, 1):
            if not own or session.updated_at > own[0].updated_at:
                return (await self.linked.bring(route, session)).session_id
        if not own:
            raise NotFound("This folder has no session to continue, in Veil, Claude Code or Codex.")
        await self.linked.catch_up(own[0].session_id)
        return own[0].session_id

    async def last_link(self, session_id: str) -> Link | None:
        """The CLI's session in which the conversation was last, unless it has gone on in Veil."""
        link = max(await self.linked.of(session_id), key=lambda each: each.seen_seq, default=None)
        later = await self.runtime.sessions.messages(session_id, link.seen_seq) if link else ()
        return link if all(message.role == "note" for message in later) else None

    async def note_limit(self, link: Link) -> bool:
        """For every route of the chain that is the same provider."""
        routes = [route for route in await self.chain(link.cwd) if route.provider == link.provider]
        return any([await self.linked.note_limit(link, route) for route in routes])

    async def mode(self, session_id: str, config: Configuration) -> PermissionMode:
        """The one that the session was left in, else the one that the settings give its agent."""
        info = await self.runtime.sessions.get(session_id)
        usual = routing.permission_mode(config.agent(info.agent, "chat"), TurnOptions(), None)
        return info.choices.permission_mode or usual

    def place(self, cwd: str) -> Place:
        own = self.runtime.place
        if cwd == own.cwd or not Path(cwd).is_dir():
            return own
        return replace(own, cwd=cwd, trust=own.trust and Path(cwd).is_relative_to(self.runtime.config.root))

    async def chain(self, cwd: str, options: TurnOptions | None = None) -> list[Route]:
        """Raises `UsageError`."""
        config = await self.runtime.configuration(self.place(cwd))
        return routing.chain(config, config.agent(None, "chat"), options or TurnOptions())

    async def candidates(
        self, cwd: str, spent: Collection[str] = (), options: TurnOptions | None = None
    ) -> list[Route]:
        """The routes of the chain that could go on now, but for the providers that are `spent`."""
        try:
            chain = await self.chain(cwd, options)
        except UsageError as error:
            if options is not None:
                raise
            self.runtime.report(f"Veil has no provider to go on with. {error}")
            return []
        resting = await self.runtime.host.database.run(cooldowns.active)
        return [r for r in chain if not r.fault and r.key not in resting and r.provider not in spent]

    async def missed(self, session_id: str, route: Route, *, fresh: bool) -> Missed:
        """Raises `Unguarded` if that is more than the CLI's window takes."""
        await self.linked.catch_up(session_id)
        history = await self.runtime.sessions.messages(session_id)
        link = next(
            (each for each in await self.linked.of(session_id) if each.provider == route.provider), None
        )
        return await run_sync(_missed, history, None if fresh else link, route)

    async def standing(self, session_id: str, cwd: str) -> tuple[str, list[str]]:
        """Where the conversation stands, in a few lines, and what of it does not go across."""
        history = await self.runtime.sessions.messages(session_id)
        return _recap(history, cwd), left_out(history, _STRANGER)


def guidance(config: Configuration, policy: Policy) -> dict[Path, str]:
    """The user's instructions, and a line for each skill. This blocks."""
    found, redact = Guidance(config, [policy]), config.redactor()
    texts = {
        each.path: f"# The user's instructions ({each.path})\n\n{each.text}" for each in found.instructions
    }
    for skill in found.skills.values():
        if skill.for_model:
            advice = f"When it fits the work, read {skill.path} and follow it."
            texts[skill.path] = f"The user has the skill {skill.name}: {skill.description[:300]} {advice}"
    return {path: redact(text) for path, text in texts.items()}


def _missed(history: Sequence[Message], link: Link | None, route: Route) -> Missed:
    if not any(message.role == "user" for message in history):
        raise EngineError("unsupported", "The session has no messages yet.")
    cli = CLIS[route.settings.type]
    room, last_seq = _ROOM * (route.settings.context_window or cli.window), history[-1].seq
    audience = replace(_STRANGER, images=route.settings.images is not False)
    whole = History(replace(audience, summaries=False)).view(history)
    if (
        link is not None
        and link.whole
        and link.type == route.settings.type
        and Path(link.position["path"]).exists()
    ):
        unseen = [message for message in whole if message.seq > link.seen_seq]
        if tokens(unseen) <= room:
            return Missed(unseen, link, last_seq)
    for view in (whole, History(audience).view(history)):
        if (size := tokens(view)) <= room:
            return Missed(view, None, last_seq)
    raise Unguarded(f"The conversation has about {size:,} tokens, which {cli.title} must get as a summary.")


def _recap(history: Sequence[Message], cwd: str) -> str:
    starts = (
        n for n in range(len(history) - 1, -1, -1) if history[n].role == "user" and not history[n].automatic
    )
    prompt, *turn = history[next(starts, 0) :]
    lines = [f"You: {one_line(prompt.text, 200)}"]
    if said := [message.text for message in turn if message.role == "assistant" and message.text.strip()]:
        lines.append(f"Last reply: {one_line(said[-1], 200)}")
    if calls := [call for message in turn for call in message.calls]:
        results = (result for m in reversed(turn) for result in m.results if result.call_id == calls[-1].id)
        outcome = result_line(calls[-1], result, 60) if (result := next(results, None)) else "outcome unknown"
        lines.append(f"Last of {count(len(calls), 'call')}: {call_line(calls[-1], cwd, 80)}: {outcome}")
    return "\n".join(lines)
