"""A session's events, and its stored messages, as updates for the editor."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime

from acp import schema

from veil.acp import calls
from veil.acp.editor import EditorConnection, Update
from veil.core.events import (
    AttemptStarted,
    Event,
    ReasoningDelta,
    Recorded,
    Sleeping,
    TextDelta,
    ToolStarted,
    Used,
)
from veil.core.messages import Image, Message, Notice, Part, Reasoning, Summary, Text, ToolCall, ToolResult
from veil.core.usage import Usage
from veil.core.wording import one_line
from veil.runtime.turn.commands import Command
from veil.tools import todos

_MARKUP = re.compile(r"[\\`*_\[\]<>&~|]")


def plain(text: str) -> str:
    """One line that Markdown shows as it is."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text, 10_000))


class Feed:
    """A listener. A live turn and a replayed one go through the same code, and so look the same."""

    def __init__(
        self,
        editor: EditorConnection,
        session_id: str,
        cwd: str,
        history: Callable[[], Sequence[Message]],
        spent: Usage,
    ) -> None:
        self.editor, self.session_id, self.cwd = editor, session_id, cwd
        self._history, self._spent = history, spent
        self._open: dict[str, tuple[str, ToolCall]] = {}
        """By the model's id, the editor's. Some models use one id again and again, and an editor must not."""
        self._streamed: set[type] = set()
        """The kinds of part that the next message has sent as deltas."""
        self._gap = ""
        """What the next text needs in front of it, so as not to run on from the last."""
        self._context = 0
        self._commands: Sequence[Command] = []

    def __call__(self, event: Event) -> None:
        match event:
            case AttemptStarted():
                self._streamed.clear()
            case TextDelta():
                self._streamed.add(Text)
                self._write(event.text)
            case ReasoningDelta():
                self._streamed.add(Reasoning)
                self._think(event.text)
            case Recorded() if event.message.role != "user":
                self._show(event.message, live=True)
            case ToolStarted() if shown := self.id_of(event.call):
                facts = calls.facts(event.call, self.cwd)  # a hook may have changed the arguments
                self.post(schema.ToolCallProgress(tool_call_id=shown, status="in_progress", **facts))
            case Used():
                self._count(event)
            case Notice():
                self._tell(event)
            case Sleeping():
                self.remark(f"{event.reason} Waiting until {datetime.fromtimestamp(event.until):%a %H:%M}.")

    def replay(self) -> None:
        for message in self._history():
            if message.role != "user":
                self._show(message, live=False)
            elif not message.automatic:
                self._gap = ""
                for part in message.parts:
                    if isinstance(part, Text | Image):
                        self.post(schema.UserMessageChunk(content=_block(part)))
        if todos.current(self._history()):
            self._plan()

    def post(self, update: Update) -> None:
        self.editor.post(self.session_id, update)

    def offer(self, commands: Sequence[Command]) -> None:
        """What the editor completes after `/`, if that has changed."""
        if commands == self._commands:
            return
        self._commands = commands
        offered = [
            schema.AvailableCommand(name=each.name, description=each.description, input=_hint(each))
            for each in commands
        ]
        self.post(schema.AvailableCommandsUpdate(available_commands=offered))

    def say(self, markdown: str) -> None:
        """A paragraph of its own."""
        if Text in self._streamed:
            self._gap = "\n\n"
        self._write(f"{markdown}\n\n")

    def remark(self, text: str) -> None:
        """Veil's own words, in the conversation."""
        self.say(f"> **Veil:** {plain(text)}")

    def begin_turn(self) -> None:
        self._gap = ""
        self._streamed.clear()

    def id_of(self, call: ToolCall) -> str | None:
        """None if the editor has no such open call."""
        shown, known = self._open.get(call.id, (None, call))
        return shown if known.name == call.name else None

    def _show(self, message: Message, live: bool) -> None:
        for index, part in enumerate(message.parts):
            told = isinstance(part, Summary) and message.provider  # by a notice, once all pieces are written
            if type(part) not in self._streamed and not told:
                self._part(part, f"{message.seq}.{index}", live)
            if isinstance(part, Text):
                self._gap = "\n\n"
        self._streamed -= {type(part) for part in message.parts}

    def _part(self, part: Part, place: str, live: bool) -> None:
        match part:
            case Text():
                self._write(part.text)
            case Reasoning():
                self._think(part.text)
            case ToolCall():
                self._open[part.id], self._gap = (place, part), ""
                self.post(
                    schema.ToolCallStart(tool_call_id=place, status="pending", **calls.facts(part, self.cwd))
                )
            case ToolResult() if part.call_id in self._open:
                shown, call = self._open.pop(part.call_id)
                self.post(schema.ToolCallProgress(tool_call_id=shown, **calls.outcome(call, part, self.cwd)))
                if live and call.name == "todo_write" and not part.is_error:
                    self._plan()
            case Notice():
                self.remark(part.text)
            case Summary():
                self.remark("The older messages were summarised to fit the model's window.")

    def _write(self, text: str) -> None:
        if text:
            self.post(schema.AgentMessageChunk(content=schema.TextContentBlock(text=self._gap + text)))
            self._gap = ""

    def _think(self, text: str) -> None:
        if text:
            self.post(schema.AgentThoughtChunk(content=schema.TextContentBlock(text=text)))

    def _tell(self, notice: Notice) -> None:
        """Passing news stays out of the conversation, if the editor has another place for it."""
        if self.editor.shows_notices and (title := one_line(notice.text, 1000)):
            severity = "info" if notice.kind == "status" else "warning"
            self.post(schema.SessionUpdateNotice(severity=severity, title=title))
        elif notice.kind != "status":
            self.remark(notice.text)

    def _plan(self) -> None:
        entries = [
            schema.PlanEntry(content=todo.content, status=todo.status, priority="medium")
            for todo in todos.current(self._history())
        ]
        self.post(schema.AgentPlanUpdate(entries=entries))

    def _count(self, used: Used) -> None:
        self._spent += used.usage
        if used.steps:
            self._context = used.usage.input_tokens + used.usage.output_tokens
        if used.context_window:
            dollars = self._spent.cost_usd
            mark = {"estimated": True} if self._spent.estimated else None
            cost = None if dollars is None else schema.Cost(amount=dollars, currency="USD", field_meta=mark)
            self.post(schema.UsageUpdate(used=self._context, size=used.context_window, cost=cost))


def _hint(command: Command) -> schema.AvailableCommandInput:
    """An editor takes no arguments for a command that has none."""
    hint = schema.UnstructuredCommandInput(hint=command.argument_hint or "arguments, if any")
    return schema.AvailableCommandInput(hint)


def _block(part: Text | Image) -> schema.TextContentBlock | schema.ImageContentBlock:
    if isinstance(part, Text):
        return schema.TextContentBlock(text=part.text)
    return schema.ImageContentBlock(data=part.data, mime_type=part.media_type)
