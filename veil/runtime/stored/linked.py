"""Veil sessions that also live in a CLI's own UI: what is done there comes into the same session."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from anyio.to_thread import run_sync

from veil.core.engine import Binding, ForeignSession
from veil.core.errors import NotFound, SessionBusy
from veil.core.events import Used
from veil.core.messages import Image, Message, Notice, Part, Summary, ToolCall, ToolResult
from veil.core.native import Growth, SessionLogs
from veil.core.redaction import Redactor
from veil.core.sessions import SessionInfo, new_id
from veil.core.tasks import PermissionMode, Place, Task, TaskRequest, TurnOptions, narrowest
from veil.runtime import routing
from veil.runtime.host import Host
from veil.runtime.routing import Route
from veil.runtime.stored.tasks import new_task
from veil.settings.loading import Configuration
from veil.store import bindings, cooldowns, links, messages, sessions, tasks, usage
from veil.store.cooldowns import Cooldown
from veil.store.database import Write, write
from veil.store.links import Link
from veil.store.usage import Payer
from veil_engines import uis

_TITLE = 200


def is_open(history: Sequence[Message]) -> bool:
    """Whether a model still owes an answer."""
    told = False
    for message in reversed(history):
        if any(isinstance(part, Summary) for part in message.parts):
            told = False  # what a CLI attaches again after a compaction asks for nothing
        elif message.automatic:
            told = True
        elif message.role != "note":
            return told or message.role != "assistant" or message.partial or bool(message.calls)
    return told


def redacted(message: Message, redact: Redactor) -> Message:
    def clean(part: Part) -> Part:
        match part:
            case Image():
                return part
            case ToolCall():
                arguments, malformed = redact.within(part.arguments), redact.within(part.malformed)
                return replace(part, arguments=arguments, malformed=malformed)
            case ToolResult():
                return replace(part, text=redact(part.text), diff=redact.within(part.diff))
        return replace(part, text=redact(part.text))

    return replace(message, parts=tuple(map(clean, message.parts)))


def title_of(text: str, redact: Callable[[str], str]) -> str:
    return " ".join(redact(text[: 20 * _TITLE]).split())[:_TITLE]


class LinkedSessions:
    """The CLIs' logs are only read here. Providers' keys are blanked out on the way in."""

    def __init__(self, host: Host, config: Configuration) -> None:
        self._host, self._database, self._config = host, host.database, config

    def sources(self) -> list[Route]:
        """The providers whose CLI keeps sessions. A CLI that the settings lack gets its default entry."""
        config = self._config
        names = [name for name, entry in config.settings.providers.items() if entry.type in uis.CLIS]
        routes = [route for name in names if not (route := routing.resolve(config, name)).fault]
        lacking = (cli for kind, cli in uis.CLIS.items() if all(r.settings.type != kind for r in routes))
        return routes + [Route(cli.name, None, None, cli.default) for cli in lacking]

    async def recent(self, cwd: str, most: int) -> list[tuple[Route, ForeignSession]]:
        """The CLIs' sessions of a folder, the newest first."""
        found: dict[str, tuple[Route, ForeignSession]] = {}
        for route in self.sources():
            for session in await run_sync(
                lambda r: self._logs(r.provider, r.settings.type).recent(cwd, most), route
            ):
                if not await self._database.run(links.is_engines, session.external_id):
                    title = title_of(session.title, self._config.redactor())
                    found.setdefault(session.external_id, (route, replace(session, title=title)))
        return sorted(found.values(), key=lambda pair: pair[1].updated_at, reverse=True)[:most]

    async def all_of(self, route: Route) -> Sequence[ForeignSession]:
        """One CLI's sessions in every folder, the newest first."""
        return await run_sync(lambda: self._logs(route.provider, route.settings.type).recent(None, None))

    async def read(self, route: Route, external_id: str) -> Sequence[Message]:
        """A CLI's session whole, with nothing stored. Raises `NotFound`."""

        def whole() -> Growth:
            logs = self._logs(route.provider, route.settings.type)
            return logs.read(logs.start_of(external_id), 0, final=True)

        return (await run_sync(whole)).messages

    async def of(self, session_id: str) -> list[Link]:
        return await self._database.quick(links.of, session_id)

    async def find(self, external_id: str) -> Link | None:
        return await self._database.quick(links.find, external_id)

    async def bring(self, route: Route, session: ForeignSession) -> Link:
        """Store a CLI's session, or what it has gained since it was last read. Raises `NotFound`."""
        kind, id = route.settings.type, session.external_id
        start = await run_sync(lambda: self._logs(route.provider, kind).start_of(id))
        cwd = session.cwd or str(self._config.cwd)
        link = Link(provider=route.provider, type=kind, external_id=id, cwd=cwd, position=start)
        link, _ = await self.take_in(await self.find(id) or link, title=session.title)
        if not link.session_id:
            raise NotFound(f"{uis.CLIS[kind].title} has no session {id!r} with messages in it.")
        return link

    async def catch_up(self, session_id: str) -> None:
        """Take in what was done in the CLIs since. Not while a turn runs in the session."""
        for link in await self.of(session_id):
            with suppress(NotFound, SessionBusy):
                await self.take_in(link)
        for provider, binding in (await self._database.quick(links.engines_of, session_id)).items():
            entry = self._config.settings.providers.get(provider)
            if binding and entry and entry.type in uis.CLIS:
                with suppress(NotFound, SessionBusy):
                    await self._take_over(session_id, provider, entry.type, binding)

    async def _take_over(self, session_id: str, provider: str, kind: str, binding: Binding) -> None:
        """A session that an engine made becomes the user's once they have worked in it."""
        position = await run_sync(lambda: self._logs(provider, kind).taken_over(binding.state))
        if position is None:
            return
        link = Link(
            session_id=session_id,
            provider=provider,
            type=kind,
            external_id=binding.external_id,
            cwd=str(self._config.cwd),
            position=position,
            seen_seq=binding.seen_seq,
            whole=False,  # it has Veil's prompt and tools, so no UI is to go on in it
        )
        async with self._host.leases.hold(session_id):
            if await self._database.quick(bindings.get, session_id, provider) != binding:
                return
            await self._append(
                session_id, (), [write(bindings.drop, session_id, provider), write(links.save, link)]
            )
        await self.take_in(link)

    async def take_in(
        self, link: Link, *, final: bool = True, payer: Route | None = None, title: str = ""
    ) -> tuple[Link, Growth]:
        """Store what its log has gained, and book that to any `payer`. Raises `NotFound` or `SessionBusy`."""
        growth = await run_sync(
            lambda: self._logs(link.provider, link.type).read(link.position, 0, final=final)
        )
        if growth.position == link.position or not (link.session_id or growth.messages):
            return link, growth
        expected = link if link.session_id else None
        if expected is None:
            link, growth = await self._home_for(link, growth, title)
        async with self._host.leases.hold(link.session_id):
            if (current := await self.find(link.external_id)) == expected:
                return await self._store(link, growth, payer), growth
        # Another process has read it meanwhile, or a rewind has cut the link.
        start = {"path": link.position["path"]}
        again = current or replace(link, session_id="", position=start, seen_seq=0, whole=True)
        return await self.take_in(again, final=final, payer=payer if current else None, title=title)

    async def handed_over(self, link: Link, notice: str) -> None:
        """The CLI's session holds all that `link` says."""
        note = [Message("note", (Notice("switch", self._config.redactor()(notice)),))] if notice else []
        async with self._host.leases.hold(link.session_id):
            await self._append(link.session_id, note, [write(links.save, link)])

    async def keep_mode(self, session_id: str, mode: PermissionMode) -> None:
        """Skipping every question is a choice for one run, so it is not stored."""
        changes = {"permission_mode": narrowest(mode, "acceptEdits")}
        await self._database.run(sessions.choose, session_id, changes)

    async def note_limit(self, link: Link, route: Route) -> bool:
        """Put the route in cooldown, if the link's session ends with a limit that still holds."""
        if holds := link.limit_ends > time.time():
            cooldown = Cooldown(route.key, route.provider, route.model, "quota", link.limit, link.limit_ends)
            await self._database.run(cooldowns.start, cooldown)
        return holds

    async def open_turn(self, session_id: str, place: Place) -> Task | None:
        """The unfinished turn as a task that `Session.resume` carries on. None if there is none."""
        async with self._host.leases.hold(session_id):
            info = await self._database.quick(sessions.get, session_id)
            if info.task_id:
                task = await self._database.quick(tasks.get, info.task_id, self._host.holder)
                if task.status != "completed" and await self._is_latest(task):
                    return task
            if not is_open(history := await self._database.run(messages.read, session_id)):
                return None
            prompts = (m.text for m in reversed(history) if m.role == "user" and not m.automatic)
            prompt = title_of(next(prompts, ""), str) or "Go on"
            request = TaskRequest(prompt=prompt, options=TurnOptions(), place=place)
            task = replace(new_task(info, request), status="interrupted")
            claim = write(tasks.claim, task, "interrupted", request)
            await self._append(
                session_id, (), [write(tasks.create, task, request), claim, write(tasks.mark_started, task)]
            )
        return task

    async def _is_latest(self, task: Task) -> bool:
        history = await self._database.run(messages.read, task.session_id)
        prompts = (m for m in reversed(history) if m.role == "user" and not m.automatic)
        return all(m.task_id or m.created_at <= task.updated_at for m in prompts)

    async def _home_for(self, link: Link, growth: Growth, title: str) -> tuple[Link, Growth]:
        """The session that it was imported as before it had a link, else a new one."""
        origin = f"{link.type}:{link.external_id}"
        for info in await self._database.run(sessions.page, limit=1, origin=origin):
            stored = await self._database.run(messages.read, info.session_id)
            if not info.rewinds and (known := _known(growth.messages, stored)):
                linked = any(other.provider == link.provider for other in await self.of(info.session_id))
                rest = [m for m in growth.messages[known[0] :] if m.role != "note"]
                if not linked:
                    link = replace(link, session_id=info.session_id, seen_seq=known[1])
                    return link, replace(growth, messages=rest, used=())
        first = next((m.text for m in growth.messages if m.role == "user" and not m.automatic), "")
        title = title_of(title or first, self._config.redactor())
        info = SessionInfo(session_id=new_id(), title=title, mode="chat", cwd=link.cwd, origin=origin)
        await self._database.run(sessions.create, info)
        return replace(link, session_id=info.session_id), growth

    async def _store(self, link: Link, growth: Growth, payer: Route | None) -> Link:
        id, redact = link.session_id, self._config.redactor()
        info = await self._database.quick(sessions.get, id)
        missed = await self._database.run(messages.read, id, link.seen_seq)
        level = all(message.role == "note" for message in missed)
        new = [redacted(m, redact) for m in _following(growth.messages, info.last_seq, level and link.whole)]
        link = replace(link, position=growth.position)
        if any(message.role != "note" for message in new):
            link = replace(link, seen_seq=info.last_seq + len(new), whole=link.whole and level)
        writes: list[Write] = []
        if answer := next((message for message in reversed(new) if message.role == "assistant"), None):
            link = replace(link, limit="", limit_ends=0)
            writes.append(write(links.note_answer, id, answer))
        if growth.limit is not None:
            since = min(time.time(), uis.modified(Path(link.position["path"])))
            ends = routing.cooldown_until(growth.limit, since) or 0
            link = replace(link, limit=redact(str(growth.limit)), limit_ends=ends)
        if payer is not None and growth.used:
            account = Payer(f"ui:{id}", id, info.agent)
            steps = await run_sync(_priced, growth.used, payer)
            writes += [write(usage.add, account, payer.provider, step) for step in steps]
            writes.append(write(cooldowns.end, payer.key))
        await self._append(id, new, [*writes, write(links.save, link)])
        if growth.mode is not None and level:
            await self.keep_mode(id, growth.mode)
        return link

    async def _append(self, session_id: str, new: Sequence[Message], also: Sequence[Write]) -> None:
        await self._database.run(messages.append, session_id, self._host.holder.id, new, also)

    def _logs(self, provider: str, kind: str) -> SessionLogs:
        cli = uis.CLIS[kind]
        own = (r.settings for r in self.sources() if (r.provider, r.settings.type) == (provider, kind))
        return cli.logs(provider, next(own, cli.default))


def _priced(steps: Sequence[Used], route: Route) -> list[Used]:
    from veil_engines import prices

    return [replace(step, usage=prices.priced(step.usage, step.model, route.settings)) for step in steps]


def _following(new: Sequence[Message], last_seq: int, summaries: bool) -> list[Message]:
    """A CLI's summary stands for all before it, so it is kept only if the CLI had seen all of that."""
    kept: list[Message] = []
    for message in new:
        match message.parts:
            case (Summary() as summary,) if summaries:
                through = last_seq + len(kept) + 1 - (message.seq - summary.through)
                kept.append(replace(message, parts=(replace(summary, through=through),)))
            case (Summary(),):
                pass
            case _:
                kept.append(message)
    return kept


def _known(read: Sequence[Message], stored: Sequence[Message]) -> tuple[int, int] | None:
    """How many of the messages in a log an earlier import holds, and the number of the last of them."""

    def marks(message: Message) -> list[str]:
        if message.role == "tool":
            return [result.call_id for result in message.results]
        return [f"{message.role}:{message.text}"] if message.text else []

    places = [(mark, index) for index, message in enumerate(read, 1) for mark in marks(message)]
    found, start = None, 0
    for message in stored:
        if message.task_id is None:
            for mark in marks(message):
                at = next((n for n in range(start, len(places)) if places[n][0] == mark), None)
                if at is not None:
                    found, start = (places[at][1], message.seq), at + 1
    return found
