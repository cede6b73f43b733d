"""Bringing conversations in: Veil's own exports, and the sessions that the user had with a CLI."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from veil.core.encoding import dumps
from veil.core.engine import ForeignSession
from veil.core.errors import NotFound
from veil.core.messages import Message
from veil.core.sessions import SessionInfo
from veil.runtime.host import Host
from veil.runtime.stored.export import Export
from veil.runtime.stored.linked import LinkedSessions, redacted, title_of
from veil.runtime.stored.sessions import StoredSessions
from veil.settings.loading import Configuration

_IDENTITY = "role", "parts", "provider", "model", "opaque", "partial", "automatic", "seq", "created_at"
"""The fields of its messages by which an export is known again. Earlier imports hold their digest."""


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
    """False if it had been imported before. A CLI's session has then been given what it has gained."""


class Importer:
    """Nothing is imported twice unless `again` is set. Providers' keys are blanked out on the way in."""

    def __init__(
        self, host: Host, config: Configuration, sessions: StoredSessions, *, again: bool = False
    ) -> None:
        self._config, self._sessions, self._again = config, sessions, again
        self._redact = config.redactor()
        self._linked = LinkedSessions(host, config)
        self._routes = self._linked.sources()

    async def add_export(self, export: Export) -> Imported:
        """It goes on in this folder: a file from elsewhere must not choose where an agent works."""
        info, config = export.session, self._config
        said = [{name: getattr(message, name) for name in _IDENTITY} for message in export.messages]
        digest = hashlib.sha256(dumps([info.session_id, said]).encode()).hexdigest()[:32]
        fresh = SessionInfo(
            session_id="",
            title=info.title,
            agent=info.agent if info.agent in config.agent_names() else "default",
            mode="chat" if info.mode == "chat" else "task",
            cwd=str(config.cwd),
            origin=f"export:{digest}",
        )
        return await self._earlier(f"export:{digest}") or await self._add(fresh, export.messages)

    async def find(self, source: str | None) -> list[Importable]:
        """Newest first. `source` is a provider's name or type, with or without `-cli`."""
        routes = [r for r in self._routes if source in (None, r.provider, *_spellings(r.settings.type))]
        if not routes:
            known = ", ".join(route.provider for route in self._routes)
            raise NotFound(f"There is no source {source!r} to import from. There are: {known}.")
        found: dict[str, Importable] = {}
        for route in routes:
            for session in await self._linked.all_of(route):
                origin = f"{route.settings.type}:{session.external_id}"
                found[origin] = found.get(origin) or Importable(
                    external_id=session.external_id,
                    provider=route.provider,
                    type=route.settings.type,
                    title=title_of(session.title, self._redact),
                    cwd=session.cwd,
                    updated_at=session.updated_at,
                    imported_as=await self._imported_as(session.external_id, origin),
                )
        return sorted(found.values(), key=lambda item: item.updated_at, reverse=True)

    async def add(self, item: Importable) -> Imported:
        """It goes on in the folder where it began. The CLI's own copy stays as it is."""
        origin = f"{item.type}:{item.external_id}"
        route = next(r for r in self._routes if (r.provider, r.settings.type) == (item.provider, item.type))
        earlier = await self._imported_as(item.external_id, origin)
        if earlier and self._again:
            cwd = item.cwd or str(self._config.cwd)
            info = SessionInfo(session_id="", title=item.title, mode="chat", cwd=cwd, origin=origin)
            return await self._add(info, await self._linked.read(route, item.external_id))
        session = ForeignSession(item.external_id, item.title, item.cwd, item.updated_at)
        id = (await self._linked.bring(route, session)).session_id
        return _imported(await self._sessions.get(id), new=id != earlier)

    async def _imported_as(self, external_id: str, origin: str) -> str | None:
        earlier = await self._linked.find(external_id) or await self._sessions.with_origin(origin)
        return earlier.session_id if earlier else None

    async def _earlier(self, origin: str) -> Imported | None:
        info = None if self._again else await self._sessions.with_origin(origin)
        return _imported(info, new=False) if info else None

    async def _add(self, info: SessionInfo, history: Sequence[Message]) -> Imported:
        history = [redacted(message, self._redact) for message in history]
        info = replace(info, title=title_of(info.title, self._redact))
        return _imported(await self._sessions.add(info, history), new=True)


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
