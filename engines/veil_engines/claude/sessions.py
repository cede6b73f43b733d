"""A session that the user had in Claude Code itself: its transcript's entries as Veil's messages.

The SDK's view of a session leaves out the bodies of commands and skills, and what sub-agents answered.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from veil.core import claude_tools
from veil.core.messages import (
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
from veil_engines.claude import blocks

_SURROUNDINGS = re.compile(
    r"environment|model|date(_change)?|instructions|nested_memory|session_context|remote_session_change"
    r"|(plan|auto)_mode.*|output_style.*|token_usage|budget_usd|compact_file_reference|.*_(listing|delta|reminder)"
)
"""What Claude Code tells each session of its surroundings and its tools. The next engine has its own."""
_COMMAND = re.compile(r"<command-name>([^<]*)</command-name>")
_LOCAL = ("<command-name>", "<local-command-")
"""A command that the UI carries out by itself. One that goes to the model begins with its message."""
_UNTYPED = ("<bash-", "<task-notification>", "[Request interrupted")
GO_ON = "<system-reminder>The turn goes on from here.</system-reminder>"
"""Claude Code's UI takes a turn up after a call's result only with a message. It is not stored."""
_TODO_CHARACTERS = 1000


def as_messages(entries: Iterable[JsonObject], provider: str, tasks: JsonObject) -> list[Message]:
    """They are not numbered yet. `tasks` is Claude's task list by id, which is kept up to date here.

    An entry gives the same messages however a transcript is read in parts, while no call is parted from
    its result.
    """
    reader = _Reader(provider, tasks)
    for entry in entries:
        try:
            reader.take(entry)
        except (ValueError, LookupError, TypeError, AttributeError):
            reader.note("warning", f"A part of Claude Code's transcript {session_log.LEFT_OUT}")
    return reader.messages


def typed(entry: JsonObject) -> str | None:
    """What a person sent to the model in this entry, with a command as they typed it."""
    match entry:
        case {"isMeta": True} | {"isCompactSummary": True}:
            return None
        case {"type": "user", "message": {"content": content}} if not any(blocks.results(content)):
            text = "\n\n".join(part.text for part in blocks.shown(content) if isinstance(part, Text))
            if text.startswith("<command-message>"):
                return _command(text)
            return None if text.startswith(_LOCAL + _UNTYPED) else text
    return None


class _Reader:
    def __init__(self, provider: str, tasks: JsonObject) -> None:
        self.messages: list[Message] = []
        self._provider, self._tasks = provider, tasks
        self._task_calls: dict[str, int] = {}
        self._time = 0.0

    def take(self, entry: JsonObject) -> None:
        with suppress(ValueError, LookupError, TypeError):
            self._time = datetime.fromisoformat(entry["timestamp"]).timestamp()
        match entry["type"]:
            case "assistant" if entry["message"].get("model") == "<synthetic>":
                if entry.get("isApiErrorMessage"):
                    self.note("warning", f"Claude Code's turn failed: {_text(entry['message']['content'])}")
            case "assistant":
                model = entry["message"].get("model")
                for block in _listed(entry["message"]["content"]):
                    self._said(block, model if isinstance(model, str) else None)
            case "user" if entry.get("isCompactSummary"):
                self.note(
                    "compaction", "Claude Code compacted its context. Veil keeps the messages from before."
                )
                self._add("note", Summary(_summary(_text(entry["message"]["content"])), 0))
            case "user" if _text(entry["message"]["content"]) != GO_ON:
                self._told(entry, entry["message"]["content"])
            case "attachment":
                self._attached(entry["attachment"], entry.get("rendered") or ())

    def note(self, kind: NoticeKind, text: str) -> None:
        self._add("note", Notice(kind, text))

    def _said(self, block: JsonObject, model: str | None) -> None:
        part: Part
        match block:
            case {"type": "text", "text": str(text)}:
                part = Text(text)
            case {"type": "thinking", "thinking": str(text)}:
                part = Reasoning(text)
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(given)}:
                part = _call(call_id, name, given)
                if name in ("TaskCreate", "TaskUpdate"):
                    self._task_calls[call_id] = len(self.messages)
            case {"type": "redacted_thinking"}:
                return
            case _:
                self.note("warning", f"A block of the kind {block['type']} in Claude's reply is left out.")
                return
        if isinstance(part, ToolCall) or part.text:
            self.messages.append(Message("assistant", (part,), self._provider, model, created_at=self._time))

    def _told(self, entry: JsonObject, content: str | list[JsonObject]) -> None:
        for block in _listed(content):
            for result in blocks.results([block]):
                unread = "\n".join(part.text for part in _unread(block.get("content") or ""))
                self._answered(replace(result, text=result.text + unread), entry.get("toolUseResult"))
        text, prompt = _text(content), typed(entry)
        if text.startswith(_LOCAL):
            if not entry.get("isMeta"):
                self.note("status", _command(text) or re.sub(r"</?local-command-\w+>", "", text))
            return
        parts = [*blocks.shown(content), *_unread(content)]
        if prompt and text.startswith("<command-message>"):
            parts = [Text(prompt), *(part for part in parts if not isinstance(part, Text))]
        self._add("user", *parts, automatic=prompt is None)

    def _answered(self, result: ToolResult, details: object) -> None:
        """Claude changes its task list an item at a time, and Veil's `todo_write` gives the whole list."""
        if (index := self._task_calls.pop(result.call_id, None)) is not None and not result.is_error:
            given = self.messages[index].calls[0].arguments
            match details:
                case {"task": {"id": id}}:
                    self._tasks[str(id)] = {"subject": "", "description": "", "status": "pending"}
                case _:
                    id = given.get("taskId")
            if task := self._tasks.get(str(id)):
                self._tasks[str(id)] = {key: str(given.get(key) or old) for key, old in task.items()}
                todos = [_todo(task) for task in self._tasks.values() if task["status"] != "deleted"]
                call = ToolCall(result.call_id, "todo_write", {"todos": todos})
                self.messages[index] = replace(self.messages[index], parts=(call,))
        self._add("tool", result)

    def _attached(self, attachment: JsonObject, rendered: Iterable[JsonObject]) -> None:
        """What the model was shown beside a message: a file, a hook's words, a sub-agent's answer."""
        match attachment:
            case {"type": "queued_command", "prompt": prompt}:
                own = attachment.get("commandMode", "prompt") == "prompt" and not attachment.get("isMeta")
                self._told({"type": "user", "message": {"content": prompt}, "isMeta": not own}, prompt)
            case {"type": kind} if not _SURROUNDINGS.fullmatch(kind):
                contents = [each["content"] for each in rendered]
                parts = [part for content in contents for part in (*blocks.shown(content), *_unread(content))]
                if not parts and kind == "file":  # older versions do not keep what they showed
                    parts = [Text(f"The user attached the file {attachment['filename']}.")]
                self._add("user", *parts, automatic=True)

    def _add(self, role: Role, *parts: Part, automatic: bool = False) -> None:
        if parts:
            self.messages.append(Message(role, parts, automatic=automatic, created_at=self._time))


def _call(call_id: str, name: str, given: JsonObject) -> ToolCall:
    if name == "AskUserQuestion" and len(claude_tools.questions(given)) > 1:
        return ToolCall(call_id, name, given)  # `ask_user` puts one question
    return ToolCall(call_id, *claude_tools.as_veil(name, given))


def _todo(task: JsonObject) -> JsonObject:
    content = ": ".join(dict.fromkeys(filter(None, (task["subject"], task["description"]))))
    return {"content": content[:_TODO_CHARACTERS], "status": task["status"]}


def _listed(content: str | list[JsonObject]) -> list[JsonObject]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text(content: object) -> str:
    return "\n\n".join(part.text for part in blocks.shown(content) if isinstance(part, Text))


def _unread(content: str | list[JsonObject]) -> list[Text]:
    """A word in place of each block that Veil has no part for, such as a PDF."""
    others = (block for block in _listed(content) if block["type"] not in ("text", "image", "tool_result"))
    return [
        Text(block.get("tool_name") or f"[Left out, as only Claude Code can read it: {block['type']}]")
        for block in others
    ]


def _command(text: str) -> str:
    name = _COMMAND.search(text)
    arguments = text.partition("<command-args>")[2].rpartition("</command-args>")[0]
    return f"{name[1]} {arguments}".strip() if name else ""


def _summary(text: str) -> str:
    """Without the words around it, which are about Claude Code's own session."""
    summary = text.partition("\nSummary:\n")[2] or text
    return summary.partition("\n\nIf you need specific details from before compaction")[0].strip()
