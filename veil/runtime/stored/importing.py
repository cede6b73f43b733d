"""Bringing conversations in: Veil's own exports, and the sessions that the user had with a CLI."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import anyio

from veil.core.encoding import dumps
from veil.core.engine import SessionSource
from veil.core.errors import EngineError, NotFound, VeilError, ungrouped
from veil.core.messages import Image, Message, Part, ToolCall, ToolResult
from veil.core.sessions import SessionInfo
from veil.runtime import routing
from veil.runtime.host import Host
from veil.runtime.routing import Route
from veil.runtime.stored.export import Export
from veil.runtime.stored.sessions import StoredSessions
from veil.settings.loading import Configuration
from veil.settings.providers import ClaudeProvider, CodexProvider

_SECONDS = 120
_TITLE = 200


@dataclass(frozen=True, slots=True, kw_only=True)
class Importable:
    external_id: str
    provider: str
    type: str
    title: str
    cwd: str | None
    updated_at: float
    imported_as: str | None
    """The session that was made of it, if any."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Imported(SessionInfo):
    new: bool
    """False if it had been imported before."""


class Importer:
    """Nothing is imported twice unless `again` is set. Providers' keys are blanked out on the way in."""

    def __init__(
        self, host: Host, config: Configuration, sessions: StoredSessions, *, again: bool = False
    ) -> None:
        self._host, self._config, self._sessions, self._again = host, config, sessions, again
        self._redact = config.redactor()
        names = [name for name, entry in config.settings.providers.items() if entry.type != "openai"]
        routes = [route for name in names if not (route := routing.resolve(config, name)).fault]
        for name, default in {"claude": ClaudeProvider(), "codex": CodexProvider()}.items():
            if all(route.settings.type != default.type for route in routes):
                routes.append(Route(name, None, None, default))
        self._routes = routes

    async def add_export(self, export: Export) -> Imported:
        """It goes on in this folder: a file from elsewhere must not choose where an agent works."""
        info, config = export.session, self._config
        digest = hashlib.sha256(dumps([info.session_id, export.messages]).encode()).hexdigest()[:32]
        fresh = SessionInfo(
            session_id="",
            title=info.title,
            agent=info.agent if info.agent in config.agent_names() else "default",
            mode="chat" if info.mode == "chat" else "task",
            cwd=str(config.cwd),
            origin=f"export:{digest}",
        )
        return await self._earlier(f"export:{digest}") or await self._add(fresh, export.messages)

    async def find(self, source: str | None, warn: Callable[[str], None]) -> list[Importable]:
        """Newest first. `source` is a provider's name or type, with or without `-cli`."""
        routes = [r for r in self._routes if source in (None, r.provider, *_spellings(r.settings.type))]
        if not routes:
            known = ", ".join(route.provider for route in self._routes)
            raise NotFound(f"There is no source {source!r} to import from. There are: {known}.")
        found: dict[str, Importable] = {}
        for route in routes:
            try:
                sessions = await self._ask(route, lambda engine: engine.list_sessions())
            except VeilError as error:
                if source is not None:
                    raise
                warn(f"The sessions of {route.provider} are left out. {error}")
                continue
            for session in sessions:
                origin = f"{route.settings.type}:{session.external_id}"
                earlier = await self._sessions.with_origin(origin)
                found[origin] = found.get(origin) or Importable(
                    external_id=session.external_id,
                    provider=route.provider,
                    type=route.settings.type,
                    title=self._title(session.title),
                    cwd=session.cwd,
                    updated_at=session.updated_at,
                    imported_as=earlier.session_id if earlier else None,
                )
        return sorted(found.values(), key=lambda item: item.updated_at, reverse=True)

    async def add(self, item: Importable) -> Imported:
        """It goes on in the folder where it began. The CLI's own copy stays as it is."""
        origin = f"{item.type}:{item.external_id}"
        if earlier := await self._earlier(origin):
            return earlier
        route = next(r for r in self._routes if (r.provider, r.settings.type) == (item.provider, item.type))
        history = await self._ask(route, lambda engine: engine.read_session(item.external_id))
        cwd = item.cwd or str(self._config.cwd)
        info = SessionInfo(session_id="", title=item.title, mode="chat", cwd=cwd, origin=origin)
        return await self._add(info, history)

    async def _ask(self, route: Route, question: Callable[[SessionSource], Any]) -> Sequence[Any]:
        """An engine that keeps no sessions answers with none."""
        answer: Sequence[Any] = ()
        with ungrouped(), anyio.move_on_after(_SECONDS) as patience:
            async with await self._host.engine(route, self._config.cwd) as engine:
                answer = await question(engine) if isinstance(engine, SessionSource) else ()
        if patience.cancelled_caught:
            raise EngineError("silent", f"{route.provider} gave no answer in {_SECONDS} s.")
        return answer

    async def _earlier(self, origin: str) -> Imported | None:
        info = None if self._again else await self._sessions.with_origin(origin)
        return _imported(info, new=False) if info else None

    async def _add(self, info: SessionInfo, history: Sequence[Message]) -> Imported:
        history = [replace(message, parts=tuple(map(self._part, message.parts))) for message in history]
        info = replace(info, title=self._title(info.title))
        return _imported(await self._sessions.add(info, history), new=True)

    def _title(self, text: str) -> str:
        return " ".join(self._redact(text).split())[:_TITLE]

    def _part(self, part: Part) -> Part:
        match part:
            case Image():
                return part
            case ToolCall():
                return replace(
                    part,
                    arguments=self._redact.within(part.arguments),
                    malformed=self._redact.within(part.malformed),
                )
            case ToolResult():
                return replace(part, text=self._redact(part.text), diff=self._redact.within(part.diff))
        return replace(part, text=self._redact(part.text))


def pick(found: Sequence[Importable], typed: str) -> Importable:
    """By its id, or by a start of it that no other has. Raises `NotFound`."""
    matches = [item for item in found if len(typed) >= 4 and item.external_id.startswith(typed.lower())]
    if len(matches) > 1:
        raise NotFound(f"More than one session starts with {typed!r}. Give more of the id.")
    if not matches:
        raise NotFound(
            f"{typed!r} is neither a file nor a session to import. `veil sessions import` lists them."
        )
    return matches[0]


def _spellings(provider_type: str) -> tuple[str, str]:
    return provider_type, provider_type.removesuffix("-cli")


def _imported(info: SessionInfo, *, new: bool) -> Imported:
    return Imported(**{name: getattr(info, name) for name in SessionInfo.__dataclass_fields__}, new=new)
