"""Claude Code's transcripts of the user's own sessions: followed as they grow, and added to."""

import json
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from veil.core.engine import ForeignSession
from veil.core.errors import EngineError, NotFound
from veil.core.events import Used
from veil.core.messages import JsonObject, Message, Summary, user_message
from veil.core.native import Growth
from veil.core.usage import Usage
from veil.core.wording import one_line
from veil.settings.providers import ClaudeProvider
from veil_engines import session_log, uis
from veil_engines.claude import sessions, transcript
from veil_engines.claude.toolset import Toolset
from veil_engines.claude.ui_arguments import MODES

_LONGEST_NAME = 200
"""Of a project's folder. Past it, Claude Code 2.1 cuts the name and adds a hash."""
_TAIL = 1 << 16
"""Claude Code keeps a session's name within this many bytes of the end."""
_WHOLE_REQUEST = b'{"type":"api-request-blob"'


class ClaudeLogs:
    """A position has the file, an offset, and what must be known of the entries before that."""

    def __init__(self, provider: str, settings: ClaudeProvider) -> None:
        self._provider = provider
        self.home = uis.home(settings, "CLAUDE_CONFIG_DIR", "~/.claude")

    def recent(self, cwd: str | None, most: int | None) -> list[ForeignSession]:
        folders = self.home.glob("projects/*") if cwd is None else self._folders(cwd)
        files = [file for folder in folders for file in folder.glob("*.jsonl")]
        found = (_describe(file) for file in sorted(files, key=uis.modified, reverse=True))
        return list(islice((session for session in found if session and cwd in (None, session.cwd)), most))

    def start_of(self, external_id: str) -> JsonObject:
        named = (
            self.home.glob(f"projects/*/{external_id}.jsonl") if re.fullmatch(r"[\w-]+", external_id) else ()
        )
        if (path := max(named, key=uis.modified, default=None)) is None:
            raise NotFound(f"Claude Code has no session {external_id!r}.")
        return {"path": str(path)}

    def taken_over(self, state: JsonObject) -> None:
        """The engine keeps its sessions where Claude Code does not look."""

    def read(self, position: JsonObject, after: int, *, final: bool) -> Growth:
        path, offset = Path(position["path"]), position.get("offset", 0)
        try:
            entries, end = _settled(_entries(path, offset), offset, final)
            kept, taken_back = _live_branch(entries, path, position)
            unsummarised = _unsummarised(kept, path)
        except OSError as error:
            raise NotFound(f"Cannot read Claude Code's transcript {path}: {error.strerror}.") from None
        tasks = dict(position.get("tasks", {}))
        messages = sessions.as_messages(kept, self._provider, tasks)
        if taken_back is not None:
            text = f"The user took the conversation back to before their message “{taken_back}”."
            messages.insert(0, user_message(f"{text} Files may have been restored too.", automatic=True))
        moved = position | {"offset": end, "tip": transcript.tip(entries) or position.get("tip")}
        moved |= {"tasks": tasks} if tasks else {}
        modes = [entry["permissionMode"] for entry in entries if "permissionMode" in entry]
        return Growth(
            used=list(_steps(entries, moved)),
            position=moved,
            messages=list(_numbered(messages, after, unsummarised)),
            limit=_limit(kept),
            mode=MODES.get(str(modes[-1]), "default") if modes else None,
        )

    def append(self, position: JsonObject, messages: Sequence[Message], cwd: Path) -> JsonObject:
        """Add to a transcript, or to a new one if `position` is empty. Returns its end. Raises `OSError`."""
        if position:
            path = Path(position["path"])
        else:
            folder = next(iter(self._folders(str(cwd))), self.home / "projects" / _folder_name(str(cwd)))
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (path := folder / f"{uuid.uuid4()}.jsonl").touch(0o600)
        entries = transcript.compose(messages, Toolset.bare(), position.get("tip"))
        common = {"sessionId": path.stem, "isSidechain": False, "cwd": str(cwd), "userType": "external"}
        entries = [entry | common for entry in entries]
        tip = transcript.tip(entries) or position.get("tip")
        if prompts := [one_line(m.text, 200) for m in messages if m.role == "user" and not m.automatic]:
            common["lastPrompt"] = prompts[-1]
        with path.open("a+b") as file:
            if entries:
                # The UI resumes from the leaf that this entry names, not from the file's last message.
                entries.append({"type": "last-prompt", "leafUuid": tip} | common)
                file.seek(max(0, file.tell() - 1))
                torn = file.read(1) not in (b"", b"\n")
                lines = [json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries]
                file.write(("\n" * torn + "".join(lines)).encode())
            return position | {"path": str(path), "offset": file.tell(), "tip": tip}

    def _folders(self, cwd: str) -> list[Path]:
        name = _folder_name(cwd)
        return sorted(self.home.glob(f"projects/{name}{'*' * (len(name) == _LONGEST_NAME)}"))


def _folder_name(cwd: str) -> str:
    """JavaScript counts a character outside the first plane as two."""
    return re.sub(r"[^A-Za-z0-9]", lambda found: "-" * (1 + (found[0] > "\uffff")), cwd)[:_LONGEST_NAME]


def _entries(path: Path, offset: int) -> Iterator[tuple[JsonObject, int]]:
    """Each entry with the offset after it. A sub-agent's is empty, and a damaged one has no type."""
    for entry, following in session_log.entries(path, offset, unwanted=(_WHOLE_REQUEST,)):
        if entry is None or not all(isinstance(entry.get(key), str | None) for key in ("uuid", "parentUuid")):
            entry = {"uuid": ""}
        yield {} if entry.get("isSidechain") else entry, following


def _blocks(entry: JsonObject, kind: str) -> list[JsonObject]:
    match entry:
        case {"message": {"content": list(content)}}:
            return [block for block in content if isinstance(block, dict) and block.get("type") == kind]
        case {"message": {"content": str(text)}} if kind == "text":
            return [{"text": text}]
    return []


def _prompt(entry: JsonObject) -> str | None:
    if entry.get("type") != "user" or entry.get("isMeta") or _blocks(entry, "tool_result"):
        return None
    return " ".join(str(block.get("text")) for block in _blocks(entry, "text"))


def _settled(lines: Iterator[tuple[JsonObject, int]], end: int, final: bool) -> tuple[list[JsonObject], int]:
    entries: list[JsonObject] = []
    waiting: set[str] = set()
    count = 0
    for entry, following in lines:
        entries.append(entry)
        waiting |= {str(block.get("id")) for block in _blocks(entry, "tool_use")}
        waiting -= {str(block.get("tool_use_id")) for block in _blocks(entry, "tool_result")}
        if _prompt(entry) is not None or entry.get("isApiErrorMessage"):
            waiting.clear()
        if final or not waiting:
            count, end = len(entries), following
    return entries[:count], end


def _live_branch(
    entries: list[JsonObject], path: Path, position: JsonObject
) -> tuple[list[JsonObject], str | None]:
    """Without the turns that were taken back, and the first prompt among those that were read before.

    Only a prompt starts a branch. The results of parallel calls also fork the chain, and all of them count.
    """
    kept: list[JsonObject] = []
    places: dict[object, int] = {position.get("tip"): 0}
    taken_back = None
    for entry in entries:
        if _prompt(entry) is not None and "parentUuid" in entry and not entry.get("isCompactSummary"):
            if (parent := entry["parentUuid"]) in places:
                if any(_prompt(later) is not None for later in kept[places[parent] :]):
                    del kept[places[parent] :]
            elif (first := _prompt_after(path, parent, position.get("offset", 0))) is not None:
                kept, taken_back = [], one_line(first)
        if "uuid" in entry:
            kept.append(entry)
            places[str(entry["uuid"])] = len(kept)
    return kept, taken_back


def _prompt_after(path: Path, parent: str | None, stop: int) -> str | None:
    passed = parent is None
    for entry, following in _entries(path, 0):
        if following > stop:
            break
        if passed and (prompt := _prompt(entry)) is not None:
            return prompt
        passed = passed or entry.get("uuid") == parent
    return None


def _unsummarised(entries: Sequence[JsonObject], path: Path) -> list[int]:
    """For each summary, how many of the messages before it Claude Code has kept in place of summarising."""
    if not (summaries := [entry.get("uuid") for entry in entries if entry.get("isCompactSummary")]):
        return []
    kept: dict[object, set[str]] = {}
    for entry, _ in _entries(path, 0):
        match entry:
            case {"compactMetadata": {"preservedMessages": {"anchorUuid": str(anchor), "uuids": list(ids)}}}:
                kept[anchor] = set(map(str, ids))
    wanted = {id for ids in kept.values() for id in ids}
    found = {id: entry for entry, _ in _entries(path, 0) if (id := str(entry.get("uuid"))) in wanted}
    return [
        len(sessions.as_messages((found[id] for id in kept.get(str(summary), ()) if id in found), "", {}))
        for summary in summaries
    ]


def _numbered(messages: Sequence[Message], after: int, unsummarised: Sequence[int]) -> Iterator[Message]:
    kept = iter(unsummarised)
    for seq, message in enumerate(messages, after + 1):
        match message.parts:
            case (Summary() as summary,):  # which follows its notice
                yield replace(message, parts=(replace(summary, through=seq - 2 - next(kept, 0)),), seq=seq)
            case _:
                yield replace(message, seq=seq)


def _steps(entries: Sequence[JsonObject], position: JsonObject) -> Iterator[Used]:
    """Each block of a reply repeats its usage. `position` keeps the last reply's id, and who pays."""
    for entry in entries:
        match entry:
            case {"type": "api-request-route", "credential": credential}:
                position["metered"] = credential != "login"
            case {"message": {"id": reply, "model": str(model), "usage": dict(counts)}} if (
                reply != position.get("reply") and model != "<synthetic>"
            ):
                position["reply"] = reply
                fresh, output, read, written = (
                    count if isinstance(count := counts.get(f"{name}_tokens"), int) else 0
                    for name in ("input", "output", "cache_read_input", "cache_creation_input")
                )
                usage = Usage(fresh + read + written, output, read, cache_write_tokens=written)
                yield Used(usage, model, position.get("metered", False))


def _limit(entries: Sequence[JsonObject]) -> EngineError | None:
    spoken = (e for e in reversed(entries) if e.get("type") == "assistant" or _prompt(e) is not None)
    # Leaving the UI, or looking at /usage, is no new turn.
    last = next((e for e in spoken if not (_prompt(e) or "").startswith(("<command-", "<local-"))), {})
    if last.get("error") not in ("rate_limit", "billing_error") or last.get("apiErrorIsTransient"):
        return None
    words = " ".join(str(block.get("text")) for block in _blocks(last, "text"))
    match last:
        case {"quotaLimits": {"resetsAt": int(resets_at) | float(resets_at)}}:
            return EngineError("quota", words, retry_at=resets_at)
    return EngineError("quota", words)


def _describe(path: Path) -> ForeignSession | None:
    with suppress(OSError):
        for entry, _ in _entries(path, 0):
            if (prompt := sessions.typed(entry)) is not None and isinstance(entry.get("cwd"), str):
                return ForeignSession(path.stem, _name(path) or prompt, entry["cwd"], uis.modified(path))
    return None


def _name(path: Path) -> str | None:
    """The one that the user gave the session, else the one that a model did."""
    tail = [entry for entry, _ in _entries(path, max(0, path.stat().st_size - _TAIL))]
    names = (entry.get(key) for key in ("customTitle", "aiTitle") for entry in reversed(tail))
    return next((name for name in names if name and isinstance(name, str)), None)
