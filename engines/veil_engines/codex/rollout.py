"""What only a thread's log file tells: the order of calls, those that Codex answered itself, and summaries.

The app-server of Codex 0.169 may pass on the calls of one reply out of order, and says nothing of a call
to an unknown tool, of arguments that are not JSON, or of a patch that does not fit its file. A run works
without this file.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from veil.core.messages import JsonObject, ToolCall, ToolResult
from veil_engines.codex import items
from veil_engines.codex.transcript import summary_text

_OWN_CONTEXT = "# AGENTS.md instructions"


class ThreadSummary(NamedTuple):
    """What one of Codex's compactions left of a conversation."""

    text: str
    """Empty if the provider encrypts it."""
    items: list[JsonObject]
    """Without the tools and instructions, which a new thread gets anew."""


class Rollout:
    """Follows the file from its present end, one step at a time."""

    def __init__(self, path: Path | None, names: Mapping[str, str]) -> None:
        """`names` gives Veil's name for each tool by the name that it is offered under."""
        self._path = path
        self._names = names
        self._offset = 0
        self._calls: dict[str, ToolCall] = {}
        self._outputs: dict[str, str] = {}
        self._dynamic: list[str] = []
        self._ends_in_result = False
        self._summary: ThreadSummary | None = None
        with suppress(OSError):
            self._offset = path.stat().st_size if path else 0

    def before(self, call_id: str) -> list[str]:
        """The step's earlier calls that Codex will ask Veil to run."""
        self._catch_up()
        return self._dynamic[: self._dynamic.index(call_id)] if call_id in self._dynamic else []

    def answered(self) -> list[tuple[ToolCall, ToolResult]]:
        """The calls that have got an answer since the last time, with the answers taken as errors."""
        self._catch_up()
        outputs, self._outputs = self._outputs, {}
        self._dynamic = [key for key in self._dynamic if key not in outputs]
        keys = [key for key in self._calls if key in outputs]
        return [(self._calls.pop(key), ToolResult(key, outputs[key], True)) for key in keys]

    def ends_in_result(self) -> bool:
        """Whether the model has yet to see the answer to a call."""
        self._catch_up()
        return self._ends_in_result

    def take_summary(self) -> ThreadSummary | None:
        """That of a compaction since the last time."""
        self._catch_up()
        summary, self._summary = self._summary, None
        return summary

    def _catch_up(self) -> None:
        if self._path is None:
            return
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                if b'"response_item"' in line[:100]:
                    with suppress(ValueError, LookupError, TypeError, RecursionError):
                        self._read(json.loads(line)["payload"])
                elif b'"compacted"' in line[:100]:
                    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                        self._summary = _summary(json.loads(line)["payload"])

    def _read(self, payload: Any) -> None:
        self._ends_in_result = "call_id" in payload and "output" in payload
        match payload:
            case {
                "type": "function_call",
                "call_id": str(key),
                "name": str(name),
                "arguments": str(text),
            } as item:
                try:
                    call = items.tool_call(key, self._names.get(name, name), json.loads(text))
                    if name in self._names and item.get("namespace") == items.NAMESPACE:
                        self._dynamic.append(key)
                except ValueError:
                    call = ToolCall(key, self._names.get(name, name), {}, malformed=text)
                self._calls[key] = call
            case {"type": "custom_tool_call", "call_id": str(key), "name": str(name), "input": str(text)}:
                self._calls[key] = ToolCall(key, name, {"input": text})
            case {"call_id": str(key), "output": str(text)}:
                self._outputs[key] = text
            case {"call_id": str(key), "output": _}:
                self._outputs[key] = ""


def _summary(payload: Any) -> ThreadSummary:
    kept = [
        {key: item[key] for key in ("type", "role", "content", "encrypted_content") if key in item}
        for item in payload["replacement_history"]
        if item.get("role") not in ("developer", "system")
        and not any(part.get("text", "").startswith(_OWN_CONTEXT) for part in item.get("content") or ())
    ]
    return ThreadSummary(summary_text(payload.get("message", "")), kept)
