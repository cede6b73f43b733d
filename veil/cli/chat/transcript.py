"""The conversation as a terminal shows it."""

import time
from collections.abc import Iterable, Sequence

from rich.text import Text

from veil.cli import describe
from veil.cli.chat.ansi import ansi, styled, wrap
from veil.cli.chat.calls import Calls, ShownCall, diff_rows
from veil.cli.chat.markdown import MarkdownStream, render
from veil.cli.chat.screen import Screen
from veil.cli.output import Style
from veil.core.changes import FileChange
from veil.core.events import (
    AttemptStarted,
    Event,
    ReasoningDelta,
    Recorded,
    Sleeping,
    SubagentCall,
    TextDelta,
    ToolFinished,
    ToolOutput,
    ToolStarted,
)
from veil.core.messages import Message, Notice, Reasoning, ToolCall, ToolResult
from veil.core.wording import count, one_line
from veil.runtime.session import Session
from veil.tools import todos
from veil.tools.todos import Todo

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_ECHOED_ROWS, _RECAP_ROWS, _RECAP_TURNS, _LISTED = 20, 8, 2, 4
_DIFF_ROWS = 2000
_TODO_MARKS = {"pending": ("[ ] ", ""), "in_progress": ("[>] ", "bold"), "completed": ("[x] ", "dim")}


class Transcript:
    """Implements `View`."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._session: Session | None = None
        self._stream: MarkdownStream | None = None
        self._thinking = False
        self._tail: list[str] | None = None
        """The stream's preview, until more arrives."""
        self._streamed: set[bool] = set()
        """Whether reasoning (True) and text (False) have come as deltas since they were last stored."""
        self._last = ""
        """The kind of what was printed last. A blank row parts one kind from the next."""
        self.calls = Calls()
        self._sleeping: Sleeping | None = None
        self._todos: Sequence[Todo] = ()
        self.steering: list[str] = []
        """What was typed for the running turn, and has not reached it yet."""

    @property
    def width(self) -> int:
        return self._screen.width

    @property
    def providers(self) -> dict[str, str]:
        """Each one's name, with its model."""
        entries = self._session.config.settings.providers if self._session else {}
        return {name: describe.route(name, entry.model) for name, entry in entries.items()}

    @property
    def cwd(self) -> str:
        return self._session.place.cwd if self._session else ""

    def __call__(self, event: Event) -> None:
        match event:
            case TextDelta() | ReasoningDelta():
                thinking = isinstance(event, ReasoningDelta)
                self._streamed.add(thinking)
                self._write(event.text, thinking)
            case Recorded():
                self._message(event.message)
            case AttemptStarted():
                self._sleeping = None
                self._streamed.clear()
            case ToolStarted():
                self.calls.start(event.call)
            case ToolOutput():
                self.calls.add_output(event.call_id, event.text)
            case SubagentCall():
                self.calls.add_beneath(event)
            case ToolFinished():
                self._tool(event.call, event.result)
            case Notice():
                self._notice(event)
            case Sleeping():
                self._sleeping = event
                self.remark(f"{event.reason} Waiting until {describe.moment(event.until)}.", "yellow")
        self._screen.redraw()

    def show(self, rows: Iterable[Text], kind: str, *, apart: bool = False) -> None:
        if lines := [ansi(row) for row in rows]:
            self._screen.print(*([""] if apart or self._last != kind else []), *lines)
            self._last = kind

    def settle(self) -> None:
        """Nothing is running any more."""
        self._end_stream()
        self.calls.settle()
        self._sleeping, self.steering = None, []

    def opened(self, session: Session) -> None:
        self._session, self._todos = session, todos.current(session.messages)
        self.calls = Calls(self.cwd, session.messages)

    def expand(self, entry: ShownCall) -> None:
        self.show(self.calls.whole(entry, self.width), "output", apart=True)

    def echo(self, text: str) -> None:
        rows = wrap(
            styled(text[: _ECHOED_ROWS * 400].strip("\n"), "bold"), self.width, Text("> ", "bold cyan")
        )
        if len(rows) > _ECHOED_ROWS or len(text) > _ECHOED_ROWS * 400:
            rows[_ECHOED_ROWS:] = [Text(f"  … {len(text):,} characters in all", "dim")]
        self.show(rows, "prompt", apart=True)

    def recap(self, session: Session) -> None:
        messages = session.messages
        self.say(f"Session {session.id}: {session.info.title}".removesuffix(": "))
        starts = [i for i, message in enumerate(messages) if message.role == "user" and not message.automatic]
        if len(starts) > _RECAP_TURNS:
            self.remark(f"… after {count(len(starts) - _RECAP_TURNS, 'earlier message')} of yours:")
        starts = starts[-_RECAP_TURNS:]
        for start, end in zip(starts, [*starts[1:], len(messages)], strict=False):
            replies = [message for message in messages[start:end] if message.role == "assistant"]
            self.echo(one_line(messages[start].text, 200) or "(an image)")
            if calls := sum(len(reply.calls) for reply in replies):
                self.remark(count(calls, "tool call"))
            answer = next((reply.text for reply in reversed(replies) if reply.text.strip()), "")
            rows = render(answer[:4000], self.width)
            self.show(rows[:_RECAP_ROWS] + [Text("…", "dim")] * (len(rows) > _RECAP_ROWS), "answer")
        if any(todo.status != "completed" for todo in self._todos):
            self.todos(self._todos)

    def say(self, text: str) -> None:
        self.show(wrap(styled(text), self.width), "remark")

    def remark(self, text: str, style: Style = "dim") -> None:
        self.show(wrap(styled(text, style), self.width), "remark")

    def table(self, rows: Sequence[tuple[str, str]]) -> None:
        column = min(max(len(name) for name, _ in rows) + 2, 30, self.width // 2)
        for name, meaning in rows:
            lead = styled(name.ljust(column), "cyan")
            if lead.cell_len > column or len(name) == column:
                self.show(wrap(lead, self.width), "remark")
                lead = Text(" " * column)
            self.show(wrap(styled(meaning), self.width, lead), "remark")

    def todos(self, todos: Sequence[Todo]) -> None:
        self._last = ""
        for todo in todos:
            mark, style = _TODO_MARKS[todo.status]
            self.show(wrap(styled(todo.content, style), self.width, Text(f"  {mark}", style)), "todos")

    def diff(self, files: Sequence[FileChange]) -> None:
        room = _DIFF_ROWS
        for file in files[:_DIFF_ROWS]:
            lines = diff_rows(file.diff) if room > 0 else []
            title = styled(f"{file.path}  {file.status}, +{file.added} -{file.removed}", "bold")
            rows = [row for line in (title, *lines[:room]) for row in wrap(line, self.width)]
            self.show(rows, "diff", apart=room > 0)
            room -= len(lines) or 1
        if room < 0:
            self.remark("That is cut short. `veil sessions diff` prints it all.")

    def aside(self, answer: str, title: str = "by the way") -> None:
        rows = [styled(title, "dim"), *render(answer, self.width - 2)]
        self.show([Text.assemble(("┃ ", "blue"), row) for row in rows], "aside")

    def offer(self, text: str) -> None:
        self._screen.editor.offer(text)

    def suggest(self, command: str) -> None:
        self._screen.editor.suggestion = command

    def live(self, activity: str | None, since: float, queued: Sequence[str]) -> list[str]:
        """The rows above the editor. `activity` names what has been running `since` then."""
        if self._tail is None:
            rows = self._dimmed(self._stream.tail()) if self._stream else []
            gap = [""] if rows and self._last != self._kind() else []
            self._tail = gap + [ansi(row) for long in rows for row in self._fitted(long)]
        now = time.monotonic()
        spinner = Text.assemble((_SPINNER[int(now * 10) % len(_SPINNER)] + " ", "cyan"))
        rows = self.calls.live(spinner, self.width)
        if self._sleeping and (left := self._sleeping.until - time.time()) > 0:
            rows.append(spinner + Text(f"Going on in {describe.duration(left)} · Ctrl-C stops", "yellow"))
        elif activity:
            lead = Text("  ") if rows else spinner
            what = "Thinking" if self._stream and self._thinking else activity
            rows.append(lead + Text(f"{what} · {describe.duration(now - since)} · Ctrl-C stops", "dim"))
        rows += [Text(f"  steering: {one_line(text)}", "dim") for text in self.steering[-_LISTED:]]
        rows += [Text(f"  next: {one_line(text)}", "dim") for text in queued[:_LISTED]]
        for row in rows:
            row.truncate(self.width, overflow="ellipsis")
        return [*self._tail, "", *map(ansi, rows)]

    def _fitted(self, row: Text) -> list[Text]:
        return [row] if row.cell_len <= self.width and "\t" not in row.plain else wrap(row, self.width)

    def _kind(self) -> str:
        return "reasoning" if self._thinking else "answer"

    def _dimmed(self, rows: list[Text]) -> list[Text]:
        return [Text(row.plain, "dim italic") for row in rows] if self._thinking else rows

    def _write(self, text: str, thinking: bool) -> None:
        if self._stream is None or thinking != self._thinking:
            self._end_stream()
            self._stream, self._thinking = MarkdownStream(), thinking
            self._last = ""
        self._stream.width, self._tail = self.width, None
        self.show(self._dimmed(self._stream.feed(text)), self._kind())

    def _end_stream(self) -> None:
        if self._stream is not None:
            self.show(self._dimmed(self._stream.close()), self._kind())
            self._stream = self._tail = None

    def _message(self, message: Message) -> None:
        if message.role == "assistant":
            reasoning = "\n\n".join(part.text for part in message.parts if isinstance(part, Reasoning))
            for thinking, text in (True, reasoning), (False, message.text):
                if text and thinking not in self._streamed:  # an engine need not stream
                    self._write(text, thinking)
                elif text:
                    self._streamed.remove(thinking)
            self._end_stream()
        elif message.role == "user" and not message.automatic:
            del self.steering[:1]
            self.echo(message.text)
        for part in message.parts:
            if isinstance(part, Notice):
                self._end_stream()
                self._notice(part)

    def _notice(self, notice: Notice) -> None:
        if notice.kind == "switch":
            title = Text("── ⇄ engine changed ".ljust(self.width, "─")[: self.width], "bold yellow")
            self.show([title, *wrap(styled(notice.text, "yellow"), self.width)], "switch", apart=True)
        else:
            self.remark(notice.text, "dim" if notice.kind in ("status", "compaction") else "yellow")

    def _tool(self, call: ToolCall, result: ToolResult) -> None:
        entry = self.calls.finish(call, result)
        if call.name == "todo_write" and not result.is_error and self._session is not None:
            before, self._todos = self._todos, todos.current(self._session.messages)
            if self._todos:
                return self.todos(self._todos) if self._todos != before else None
        return self.show(self.calls.summary(entry, self.width), "tool")
