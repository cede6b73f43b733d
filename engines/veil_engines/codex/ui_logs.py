"""Codex's logs of the user's own threads, followed as they grow."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from veil.core.engine import ForeignSession
from veil.core.errors import EngineError, NotFound
from veil.core.events import Used
from veil.core.messages import JsonObject
from veil.core.native import Growth
from veil.core.tasks import PermissionMode
from veil.core.usage import Usage
from veil.settings.providers import CodexProvider
from veil_engines import uis
from veil_engines.codex import logfile, sessions, transcript

_LOOKED_AT = 2000
"""The newest logs, of all folders together."""


def mode_of(approvals: object, sandbox: str, collaboration: object) -> PermissionMode:
    """`sandbox` is read-only, workspace-write or danger-full-access, in any of Codex's spellings."""
    if isinstance(collaboration, dict) and collaboration.get("mode") == "plan":
        return "plan"
    if sandbox.startswith("read") and approvals == "never":
        return "plan"
    if approvals == "untrusted" or not sandbox.startswith(("workspace", "danger")):
        return "default"
    return "acceptEdits" if sandbox.startswith("workspace") else "bypassPermissions"


class CodexLogs:
    """A position has the log's first file, a place in the log, and what must be known of what came before."""

    def __init__(self, provider: str, settings: CodexProvider) -> None:
        self._provider, self._keyed = provider, bool(settings.api_key)
        self._home = uis.home(settings, "CODEX_HOME", "~/.codex")

    def recent(self, cwd: str | None, most: int | None) -> list[ForeignSession]:
        files = sorted(self._home.glob("sessions/*/*/*/rollout-*.jsonl"), key=uis.modified, reverse=True)
        found: dict[str, ForeignSession] = {}
        described = (_describe(file, cwd) for file in files[: most and _LOOKED_AT])
        for session in islice(filter(None, described), most):
            found.setdefault(session.external_id, session)
        names = self._names()
        return [replace(session, title=names.get(id) or session.title) for id, session in found.items()]

    def start_of(self, external_id: str) -> JsonObject:
        for folder in ("sessions/*/*/*", "archived_sessions") if re.fullmatch(r"[\w-]+", external_id) else ():
            for log in self._home.glob(f"{folder}/rollout-*-{external_id}.jsonl"):
                return {"path": str(log)}
        raise NotFound(f"Codex has no session {external_id!r}.")

    def taken_over(self, state: JsonObject) -> JsonObject | None:
        if not sessions.typed_since(since := state.get("position", ""), self._provider):
            return None
        return {"path": str(logfile.file_of(since)), "at": since, "typed": True}

    def read(self, position: JsonObject, after: int, *, final: bool) -> Growth:
        log, since = Path(position["path"]), position.get("at", "")
        if final:  # while it runs, the UI tells when the file changes
            log = logfile.latest(log)
        if since == logfile.end(log):
            return Growth(position=position)
        position = dict(position)
        typed = position.pop("typed", False)
        read = transcript.read(log, self._provider, since, after=after, final=final, typed=typed)
        moved, used, mode = position | {"at": read.position, "path": str(log)}, [], None
        with suppress(OSError):
            for entry, following in logfile.entries(log, since) if read.position != since else ():
                match entry:
                    case {"type": "turn_context", "payload": dict(context)}:
                        model, mode = context.get("model"), _mode(context)
                        moved["model"] = model if isinstance(model, str) else None
                    case {"payload": {"type": "thread_settings_applied", "thread_settings": dict(context)}}:
                        mode = _mode(context)
                    case {"payload": {"type": "token_count"} as event}:
                        limits = event.get("rate_limits") or {}
                        with suppress(AttributeError, TypeError):  # counts in a form that is not known
                            used += self._step(event.get("info") or {}, limits, moved)
                            moved["resets_at"] = _reset(limits)
                if following == read.position:
                    break
        limit = read.failure if read.failure and read.failure.kind == "quota" else None
        if limit and isinstance(resets_at := moved.get("resets_at"), int):  # its words give only the minute
            limit = EngineError("quota", str(limit), retry_at=resets_at)
        return Growth(position=moved, messages=read.messages, used=used, limit=limit, mode=mode)

    def _names(self) -> dict[str, str]:
        """Those that the user gave threads, by id."""
        names = {}
        with suppress(OSError):
            for entry, _ in logfile.entries(self._home / "session_index.jsonl"):
                match entry:
                    case {"id": str(id), "thread_name": str(name)}:
                        names[id] = name
        return names

    def _step(self, info: JsonObject, limits: JsonObject, position: JsonObject) -> list[Used]:
        """A request that failed repeats the counts of the one before."""
        total, last = (info.get("total_token_usage") or {}).get("total_tokens"), info.get("last_token_usage")
        if total == position.get("total") or not last or not last.get("input_tokens"):
            return []
        position["total"] = total
        read, output, cached, written = (
            count if isinstance(count := last.get(f"{name}_tokens"), int) else 0
            for name in ("input", "output", "cached_input", "cache_write_input")
        )
        metered = self._keyed or not (limits.get("primary") or limits.get("plan_type"))
        return [Used(Usage(read, output, cached, cache_write_tokens=written), position.get("model"), metered)]


def _reset(limits: JsonObject) -> float | None:
    """When the last of the spent windows resets."""
    windows = (limits.get(place) or {} for place in ("primary", "secondary"))
    spent = (window.get("resets_at") for window in windows if (window.get("used_percent") or 0) >= 100)
    return max(filter(None, spent), default=None)


def _mode(context: JsonObject) -> PermissionMode:
    match context:
        case {"permission_profile": {"type": "disabled"}}:
            sandbox = "danger-full-access"
        case {"permission_profile": {"file_system": {"entries": list(entries)}}}:
            writes = any(isinstance(entry, dict) and entry.get("access") == "write" for entry in entries)
            sandbox = "workspace-write" if writes else "read-only"
        case {"sandbox_policy": {"type": str(sandbox)}}:
            pass
        case _:
            sandbox = ""
    return mode_of(context.get("approval_policy"), sandbox, context.get("collaboration_mode"))


def _describe(log: Path, cwd: str | None) -> ForeignSession | None:
    """None for a sub-agent's thread, and for one that nobody has typed in."""
    with suppress(OSError, NotFound):
        header = logfile.header(log)
        folder = folder if isinstance(folder := header.get("cwd"), str) else None
        if cwd not in (None, folder) or not isinstance(header.get("source"), str):
            return None
        for entry, _ in logfile.entries(log):
            match entry:
                case {"payload": {"item": {"type": "UserMessage", "content": list(content)}}}:
                    title = " ".join(str(p["text"]) for p in content if isinstance(p, dict) and p.get("text"))
                case {"payload": {"type": "user_message", "message": str(title)}}:
                    pass
                case _:
                    continue
            return ForeignSession(log.stem.partition("_")[0][-36:], title, folder, uis.modified(log))
    return None
