"""What only a thread's log file tells: the order of the model's calls, and those that Codex answered itself.

The app-server of Codex 0.169 may pass on the calls of one reply out of order, and says nothing of a call
to an unknown tool, of arguments that are not JSON, or of a patch that does not fit its file. Nothing runs
on the word of this file, and a run works without it.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from veil.core.messages import ToolCall, ToolResult
from veil_engines.codex import items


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
        with suppress(OSError):
            self._offset = path.stat().st_size if path else 0

    def before(self, call_id: str) -> list[str]:
        """The step's earlier calls that Codex will ask Veil to run."""
        self._catch_up()
        return self._dynamic[: self._dynamic.index(call_id)] if call_id in self._dynamic else []

    def end_step(self) -> list[tuple[ToolCall, ToolResult]]:
        """The step's calls with Codex's answers, taken as errors."""
        self._catch_up()
        calls, outputs = self._calls, self._outputs
        self._calls, self._outputs, self._dynamic = {}, {}, []
        return [(call, ToolResult(key, outputs[key], True)) for key, call in calls.items() if key in outputs]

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

    def _read(self, payload: Any) -> None:
        match payload:
            case {"namespace": "clock"}:
                pass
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
