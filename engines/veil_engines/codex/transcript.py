"""A session that the user had in Codex itself, read from its log as Veil's messages.

The app-server's view of a thread leaves out images, sub-agents' answers, summaries and failed calls.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from veil.core.errors import EngineError, NotFound
from veil.core.messages import (
    Image,
    JsonObject,
    Message,
    Notice,
    NoticeKind,
    Part,
    Reasoning,
    Role,
    Summary,
    Text,
    ToolCall,
    ToolResult,
)
from veil_engines import session_log
from veil_engines.codex import failures, logfile, native, patches
from veil_engines.codex.catalog import PATCH
from veil_engines.codex.logfile import Position

_OUTPUT_CHARACTERS = 48_000
"""Of a command in a script. It is about what Codex shows its model of one that is called directly."""

_OWN_CONTEXT = ("# AGENTS.md instructions", "<environment_context>", "<user_instructions>")
_OWN_KINDS = ("agents_md.", "environments.", "plugins.", "apps.")
"""What Codex tells each thread of its surroundings. The next engine has its own."""
_IMAGE_TAG = re.compile(r"<image(?: name=.*)?>|</image>")
_FAILED = re.compile(r"(?:.*\n){0,3}?(?:Process exited with code|Exit code:) -?[1-9]|Script failed|aborted")
_TURN_EDGES = ("task_started", "task_complete", "turn_aborted")

_Exchange = tuple[ToolCall, ToolResult]


@dataclass(frozen=True, slots=True)
class CodexTranscript:
    messages: list[Message]
    position: Position
    """Give it as `since` to get what follows."""
    failure: EngineError | None
    """What ended the last turn, if that was read and has failed."""


def read(
    log: Path,
    provider: str,
    since: Position = "",
    *,
    after: int = 0,
    final: bool = False,
    typed: bool = False,
) -> CodexTranscript:
    """The messages are numbered to follow message `after`. This blocks. Raises `NotFound`.

    Unless the log is `final`, it stops before a call that has no result yet. With `typed`, it starts at
    the first thing that a person typed, and so passes over Veil's own turns.
    """
    try:
        reader = _LogReader(provider, Path(str(logfile.header(log).get("cwd"))), after)
        position, count = since, 0
        for entry, following in logfile.entries(log, since):
            if not (typed := typed and not _is_typed(entry)) and entry != {}:
                reader.take(entry)
            if final or not reader.open:
                position, count = following, len(reader.messages)
    except OSError as error:
        raise NotFound(f"Cannot read Codex's log {log}: {error.strerror}.") from None
    if final:
        reader.close_calls()
    return CodexTranscript(reader.messages if final else reader.messages[:count], position, reader.failure)


def _is_typed(entry: Any) -> bool:
    match entry:
        case {"payload": {"type": "message", "role": "user"} as item}:
            return any(kind.startswith(("user.", "shell.user")) for kind in _kinds(item))
    return False


@dataclass(slots=True)
class _OpenCall:
    call: ToolCall
    effects: list[tuple[str, _Exchange]] = field(default_factory=list)
    """What Codex logged of it, or of the calls in its script, by the name of Codex's tool."""


class _LogReader:
    def __init__(self, provider: str, cwd: Path, after: int) -> None:
        self.messages: list[Message] = []
        self.open: dict[str, _OpenCall] = {}
        self.failure: EngineError | None = None
        self._provider, self._cwd, self._after = provider, cwd, after
        self._model: str | None = None
        self._time = 0.0

    def take(self, entry: Any) -> None:
        with suppress(ValueError, LookupError, TypeError):
            self._time = datetime.fromisoformat(entry["timestamp"]).timestamp()
        try:
            match entry["type"], entry.get("payload"):
                case "response_item", item if not (entry.get("metadata") or {}).get("compaction_output"):
                    self._item(item)
                case "event_msg", event:
                    self._event(event)
                case "turn_context", {"model": str(model)}:
                    self._model = model
                case "compacted", payload:
                    self._compacted(payload.get("message") or "")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            self._note("warning", f"A part of Codex's log {session_log.LEFT_OUT}")

    def close_calls(self) -> None:
        """Their outcome is unknown, which is how a call with no result reads."""
        calls, self.open = self.open.values(), {}
        for opened in calls:
            self._add("assistant", opened.call)

    def _item(self, item: JsonObject) -> None:
        match item:
            case {"type": "message", "role": "assistant", "content": content}:
                self._add("assistant", *_parts(content))
            case {"type": "message", "role": role, "content": content}:
                self._told(role, content, _kinds(item))
            case {"type": "agent_message", "content": content}:
                self._add("user", *_parts(content), automatic=True)
            case {"type": "reasoning"}:
                texts = [part["text"] for part in item.get("summary") or item.get("content") or ()]
                self._add("assistant", *([Reasoning("\n\n".join(texts))] if texts else ()))
            case {"type": "function_call" | "custom_tool_call" | "local_shell_call" | "tool_search_call"}:
                call = native.from_item(item, self._cwd)
                self.open[call.id] = _OpenCall(call)
            case {"type": "tool_search_output", "call_id": str(call_id), "tools": tools}:
                self._answered(call_id, [Text(", ".join(str(tool.get("name")) for tool in tools))])
            case {"call_id": str(call_id), "output": output}:
                self._answered(call_id, _parts(output))
            case {"output": output}:
                self._add("user", *_parts(output), automatic=True)
            case {"type": "web_search_call"}:
                action = {key: value for key, value in (item.get("action") or {}).items() if key != "type"}
                call = ToolCall(self._new_id(), "web_search", action)
                self._exchange(call, ToolResult(call.id, "Codex did not keep the results."))
            case {"type": "image_generation_call", "result": str(data)}:
                call = ToolCall(self._new_id(), "image_generation", {"prompt": item.get("revised_prompt")})
                self._exchange(call, ToolResult(call.id, "", images=(Image("image/png", data),) * bool(data)))
            case {"type": kind} if not re.search("compaction|additional_tools|configuration|snapshot", kind):
                self._note("warning", f"An item of the kind {kind} in Codex's log is left out.")

    def _told(self, role: str, content: list[JsonObject], kinds: list[str]) -> None:
        """A person's words, and what Codex adds in their name: a skill's text, a `!` command, a hook's."""
        kinds = kinds if len(kinds) == len(content) else ["unknown"] * len(content)
        kept = [
            (part, kind)
            for part, kind in zip(content, kinds, strict=True)
            if (role == "user" or kind.startswith("hooks."))
            and not kind.startswith(_OWN_KINDS)
            and (kind.startswith("user.") or not part.get("text", "").startswith(_OWN_CONTEXT))
            and not _IMAGE_TAG.fullmatch(part.get("text", ""))
        ]
        automatic = not any(kind.startswith(("user.", "unknown")) for _, kind in kept)
        self._add("user", *_parts([part for part, _ in kept]), automatic=automatic)

    def _event(self, event: JsonObject) -> None:
        if event["type"] in _TURN_EDGES:
            self.close_calls()
            self.failure = None
        match event:
            case {"type": "item_completed", "item": {"type": "CommandExecution", "id": str(key)} as item}:
                self._effect(key, "exec_command", [self._command(item)])
            case {
                "type": "item_completed",
                "item": {"id": str(key), "changes": dict(files), "status": status},
            } | {
                "type": "patch_apply_end",
                "call_id": str(key),
                "changes": dict(files),
                "status": status,
            } if files:
                self._effect(key, PATCH, list(_patched(key, files, status)))
            case {"type": "task_complete", "error": {"message": str(words)} as error}:
                flag = re.sub(r"_([a-z])", lambda m: m[1].upper(), json.dumps(error.get("codex_error_info")))
                outcome = failures.outcome({"message": words, "codexErrorInfo": json.loads(flag)}, None)
                self.failure = outcome if isinstance(outcome, EngineError) else None
                self._note("warning", f"Codex's turn failed: {words}")
            case {"type": "thread_rolled_back"}:
                turns = event.get("num_turns") or "some"
                text = f"The user took back {turns} of the latest turns. What they did to files stays."
                self._add("user", Text(text), automatic=True)

    def _command(self, item: JsonObject) -> _Exchange:
        folder = unquote(urlsplit(item["cwd"]).path) if item.get("cwd") else None
        call = native.shell_call(item["id"], {"command": item["command"], "workdir": folder}, self._cwd)
        text = item.get("aggregated_output") or ""
        if (excess := len(text) - _OUTPUT_CHARACTERS) > 0:
            half = _OUTPUT_CHARACTERS // 2
            text = f"{text[:half]}\n[{excess:,} characters are left out.]\n{text[-half:]}"
        if failed := item.get("status") != "completed":
            text += f"\n[The command {item.get('status')}. Exit status: {item.get('exit_code')}.]"
        return call, ToolResult(call.id, text, is_error=failed)

    def _effect(self, key: str, tool: str, exchanges: list[_Exchange]) -> None:
        """A call in a script is stored at once. The result of a direct call comes in an item of its own."""
        if key.startswith("exec-"):
            for exchange in exchanges:
                self._exchange(*exchange)
            key = next((id for id, opened in reversed(self.open.items()) if opened.call.name == "exec"), "")
        if key in self.open:
            self.open[key].effects += [(tool, exchange) for exchange in exchanges]

    def _answered(self, call_id: str, parts: list[Text | Image]) -> None:
        if (opened := self.open.pop(call_id, None)) is None:
            self._add("user", Text("More from an earlier call:"), *parts, automatic=True)
            return
        call, text = opened.call, "\n".join(part.text for part in parts if isinstance(part, Text))
        if call.name == PATCH and opened.effects:
            for _, exchange in opened.effects:
                self._exchange(*exchange)
        elif not (call.name == "exec" and _adds_nothing(opened, parts)):
            failed = bool(_FAILED.match(text[:300])) or (call.name == PATCH and "Success" not in text)
            images = tuple(part for part in parts if isinstance(part, Image))
            self._exchange(call, ToolResult(call.id, text, failed, images))

    def _compacted(self, message: str) -> None:
        self._note("compaction", "Codex compacted its context. Veil keeps the messages from before.")
        if text := summary_text(message):
            self._add("note", Summary(text, self._after + len(self.messages)))

    def _exchange(self, call: ToolCall, result: ToolResult) -> None:
        self._add("assistant", call)
        self._add("tool", result)

    def _note(self, kind: NoticeKind, text: str) -> None:
        self._add("note", Notice(kind, text))

    def _new_id(self) -> str:
        return f"codex_{self._after + len(self.messages)}"

    def _add(self, role: Role, *parts: Part, automatic: bool = False) -> None:
        if parts:
            seq = self._after + len(self.messages) + 1
            message = Message(role, parts, automatic=automatic, seq=seq, created_at=self._time)
            wrote = role == "assistant"
            self.messages.append(
                replace(message, provider=self._provider, model=self._model) if wrote else message
            )


def summary_text(message: str) -> str:
    """Of a `compacted` entry, whose first line tells Codex's model what the rest is. Empty if encrypted."""
    return message.partition("\n")[2].strip()


def _adds_nothing(script: _OpenCall, printed: list[Text | Image]) -> bool:
    """Whether the commands and patches that were stored for a script say all that it did and printed."""
    used = set(re.findall(r"\btools\b\W{0,2}(\w*)", str(script.call.arguments.get("input"))))
    texts = [part.text for part in printed if isinstance(part, Text)]
    if not used or used != {tool for tool, _ in script.effects} or len(texts) < max(len(printed), 1):
        return False
    status, _, first = texts[0].partition("Output:\n")
    outputs = "\n".join(result.text for _, (_, result) in script.effects)
    return status.startswith("Script completed") and all(
        text == "{}" or text in outputs or (text.startswith('{"chunk_id"') and '"exit_code"' in text[:200])
        for text in (first, *texts[1:])
    )


def _patched(key: str, files: JsonObject, status: str) -> Iterator[_Exchange]:
    listed = [
        {"path": path, "kind": change, "diff": change.get("unified_diff", change.get("content"))}
        for path, change in files.items()
    ]
    for change in patches.past_changes(key, listed):
        if status == "completed":
            yield change.call, ToolResult(change.call.id, change.outcome, diff=change.diff or None)
        else:
            yield change.call, ToolResult(change.call.id, f"The patch was {status}.", is_error=True)


def _kinds(item: JsonObject) -> list[str]:
    """Where each part of a message came from. Older logs do not say."""
    match item.get("internal_chat_message_metadata_passthrough"):
        case {"content_item_kinds": list(kinds)}:
            return list(map(str, kinds))
    return []


def _parts(content: str | list[JsonObject]) -> list[Text | Image]:
    return [Text(content)] if isinstance(content, str) else list(map(_part, content))


def _part(part: JsonObject) -> Text | Image:
    match part:
        case {"text": str(text)}:
            return Text(text)
        case {"image_url": str(url)} if url.startswith("data:"):
            media_type, _, data = url.removeprefix("data:").partition(";base64,")
            return Image(media_type, data)
        case {"image_url": str(url)}:
            return Text(f"[An image at {url}]")
    return Text(f"[Left out, as only Codex can read it: {part['type']}]")
