"""Tool calls as a terminal shows them: while they run, once they have ended, and in full."""

import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from rich.text import Text

from veil.cli.chat.ansi import styled, verbatim, wrap
from veil.core.events import SubagentCall
from veil.core.messages import Message, ToolCall, ToolResult
from veil.core.wording import call_line, count, result_line

KEPT = 500
"""Calls that can be shown in full."""
DIFF_ROWS = 24
_RUNNING, _LAST_LINES, _LAST_CALLS, _CALLS_BENEATH = 4, 5, 3, 12
_OUTPUT = 30_000
"""Characters that are kept of what a running call has printed."""
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


@dataclass
class ShownCall:
    call: ToolCall
    result: ToolResult | None = None
    agent: str = ""
    """The sub-agent that made it."""
    output: str = ""
    """The end of what it has printed, while it runs."""
    beneath: list["ShownCall"] = field(default_factory=list)
    """The calls of the agents that it waits for."""
    reviewed: bool = False
    """Its diff was shown when the user approved it."""


def diff_rows(diff: str) -> list[Text]:
    lines = diff.replace("\r\n", "\n").rstrip("\n").split("\n")
    start = next((index for index, line in enumerate(lines) if line.startswith("@@")), 0)
    return [verbatim(line, _DIFF_STYLES.get(line[:1], "")) for line in lines[start:]]


def argument_rows(call: ToolCall) -> list[Text]:
    """The whole command, or else every argument."""
    if call.name == "bash":
        lasting = [Text("It keeps running, in the background.", "dim")] * bool(
            call.arguments.get("background")
        )
        return [verbatim(f"$ {call.arguments.get('command', '')}"), *lasting]
    return [
        verbatim(f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}")
        for name, value in call.arguments.items()
    ]


class Calls:
    """Those of one session."""

    def __init__(self, cwd: str = "", messages: Sequence[Message] = ()) -> None:
        self.entries = deque[ShownCall](maxlen=KEPT)
        """The oldest first, with those that still run."""
        self._cwd = cwd
        self._running: dict[str, ShownCall] = {}
        self._reviewed: set[str] = set()
        """The paths of approved edits that have not ended."""
        made: dict[str, ToolCall] = {}
        for message in messages:
            made.update((call.id, call) for call in message.calls)
            self.entries += (ShownCall(made.pop(r.call_id), r) for r in message.results if r.call_id in made)

    def start(self, call: ToolCall) -> ShownCall:
        self._running[call.id] = entry = ShownCall(call)
        self.entries.append(entry)
        return entry

    def add_output(self, call_id: str, text: str) -> None:
        if entry := self._running.get(call_id):
            entry.output = (entry.output + text)[-_OUTPUT:]

    def add_beneath(self, event: SubagentCall) -> None:
        if (parent := self._running.get(event.call_id)) is None:
            return
        key = event.agent, event.call.id
        same = (e for e in reversed(parent.beneath) if e.result is None and (e.agent, e.call.id) == key)
        if (entry := next(same, None)) is None:
            parent.beneath.append(entry := ShownCall(event.call, agent=event.agent))
            self.entries.append(entry)
        if event.result is not None:
            self._end(entry, event.call, event.result)

    def finish(self, call: ToolCall, result: ToolResult) -> ShownCall:
        if call.id not in self._running:  # it was denied
            self.start(call)
        self._end(entry := self._running.pop(call.id), call, result)
        return entry

    def reviewed(self, call: ToolCall) -> None:
        self._reviewed.add(str(call.arguments.get("path")))

    def settle(self) -> None:
        self._running.clear()
        self._reviewed.clear()

    def label(self, entry: ShownCall) -> str:
        outcome = result_line(entry.call, entry.result, 60) if entry.result else "running"
        return f"{entry.agent and entry.agent + ': '}{call_line(entry.call, self._cwd, 60)} · {outcome}"

    def live(self, spinner: Text, width: int) -> list[Text]:
        """Each running call, with its last lines or its agent's last calls."""
        rows = []
        for entry in list(self._running.values())[:_RUNNING]:
            rows.append(spinner + call_line(entry.call, self._cwd))
            lines = entry.output.rstrip().rsplit("\n", _LAST_LINES)[-_LAST_LINES:] if entry.output else ()
            rows += [styled(f"  │ {line[:width].expandtabs(4)}", "dim") for line in lines]
            rows += [Text("  ") + self._line(inner, width - 2) for inner in entry.beneath[-_LAST_CALLS:]]
        return rows

    def summary(self, entry: ShownCall, width: int) -> list[Text]:
        """A line, an edit's diff, and of an agent's calls the last, those that failed and the edits."""
        rows, left_out = [self._line(entry, width)], 0
        if entry.result and entry.result.diff and not entry.reviewed:
            changes = diff_rows(entry.result.diff)
            rows += [Text("  ") + row for row in changes[:DIFF_ROWS]]
            if len(changes) > DIFF_ROWS:
                rows.append(
                    Text(f"  … {count(len(changes) - DIFF_ROWS, 'more line')}. Ctrl-O shows all", "dim")
                )
        for age, inner in zip(range(len(entry.beneath), 0, -1), entry.beneath, strict=True):
            if age <= _CALLS_BENEATH or (inner.result and (inner.result.is_error or inner.result.diff)):
                rows += [Text("  ") + row for row in self.summary(inner, width - 2)]
            else:
                left_out += 1
        if left_out:
            rows.insert(1, Text(f"  … {count(left_out, 'earlier call')}. Ctrl-O lists them", "dim"))
        for row in rows:
            row.expand_tabs(4)
            row.truncate(width, overflow="ellipsis")
        return rows

    def whole(self, entry: ShownCall, width: int) -> list[Text]:
        """Its output is not wrapped here, so that it copies as it is."""
        result, rows = entry.result, [self._line(entry, width)]
        if result is not None and result.diff:
            return rows + diff_rows(result.diff) + wrap(styled(result.text, "dim"), width)
        for row in argument_rows(entry.call):
            row.stylize("dim")
            rows += wrap(row, width)
        return rows + [
            styled(line) for line in (result.text if result else entry.output).rstrip().split("\n")
        ]

    def _end(self, entry: ShownCall, call: ToolCall, result: ToolResult) -> None:
        path = str(call.arguments.get("path"))
        entry.result, entry.output, entry.reviewed = result, "", bool(result.diff) and path in self._reviewed
        if result.diff or result.is_error:
            self._reviewed.discard(path)

    def _line(self, entry: ShownCall, width: int) -> Text:
        call, result = entry.call, entry.result
        agent = styled(entry.agent and f"{entry.agent}: ", "dim")
        if result is None:
            return Text.assemble(("· ", "cyan"), agent, call_line(call, self._cwd))
        outcome = result_line(call, result)
        room = max(12, width - len(agent) - len(call.name) - 6 - min(len(outcome), width // 3))
        row = Text.assemble(
            ("✗ ", "red") if result.is_error else ("✓ ", "green"),
            agent,
            call_line(call, self._cwd, room),
            (f"  {outcome}", "red" if result.is_error else "dim"),
        )
        row.truncate(width, overflow="ellipsis")
        return row
