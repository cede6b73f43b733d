"""A chat with no terminal: each line is a turn or a command. Results go to stdout, the rest to stderr."""

import io
import json
import sys
from collections.abc import Iterator, Sequence

import anyio

from veil.cli.chat import commands
from veil.cli.chat.chat import Chat
from veil.cli.flags import SessionFlags
from veil.cli.output import Style, err, out
from veil.cli.progress import Progress
from veil.cli.running import EXIT_STATUS
from veil.core.changes import FileChange
from veil.core.errors import UsageError
from veil.core.events import Event, TurnEnded
from veil.core.tasks import MAX_PROMPT, TurnOptions
from veil.core.wording import call_line, count
from veil.runtime.runtime import Runtime
from veil.runtime.session import Session
from veil.tools.todos import Todo, checklist


class Plain:
    """Implements `View`."""

    def __init__(self) -> None:
        self._progress = Progress()
        self.unread = False
        """Whoever read stdout has gone."""

    def __call__(self, event: Event) -> None:
        self._progress(event)
        if isinstance(event, TurnEnded):
            if event.task.output is not None:
                self.say(str(event.task.output).rstrip("\n"))
            for denial in (*event.task.denied, *event.task.subagent_denied):
                err(f"Denied {call_line(denial.call, self._progress.cwd)}: {denial.reason}", "yellow")

    def opened(self, session: Session) -> None:
        self._progress.cwd = session.place.cwd

    def recap(self, session: Session) -> None:
        err(f"Session {session.id} goes on after {count(len(session.messages), 'message')}.", "dim")

    def say(self, text: str) -> None:
        self.unread |= not out(text)

    def remark(self, text: str, style: Style = "dim") -> None:
        err(text, style)

    def table(self, rows: Sequence[tuple[str, str]]) -> None:
        column = max(len(name) for name, _ in rows) + 2
        self.say("\n".join((name.ljust(column) + meaning).rstrip() for name, meaning in rows))

    def todos(self, todos: Sequence[Todo]) -> None:
        self.say(checklist(todos))

    def diff(self, files: Sequence[FileChange]) -> None:
        self.say("".join(file.diff for file in files).removesuffix("\n"))

    def aside(self, answer: str, title: str = "") -> None:
        self.say(answer)

    def offer(self, text: str) -> None:
        """There is no line to put it in."""

    def suggest(self, command: str) -> None:
        """There is no key to press."""


async def converse(
    runtime: Runtime, conversation: SessionFlags, options: TurnOptions, lines: Iterator[str]
) -> int:
    """The exit status of the first turn that stayed unfinished, or else of the first line that failed.

    Nobody is asked anything: the next line was written before the question, so it cannot be the answer.
    """
    view, status = Plain(), 0
    chat = Chat(runtime, view, options, asker=None)
    await chat.enter(await conversation.session_id(runtime), conversation.agent)
    try:
        while not (chat.leaving or view.unread):
            line = await anyio.to_thread.run_sync(lambda: next(lines, None), abandon_on_cancel=True)
            if line is None:
                break
            if line.strip() and (error := await commands.perform(chat, line)):
                status = status or (2 if isinstance(error, UsageError) else 1)
    finally:
        chat.farewell()
    return next((EXIT_STATUS.get(task.status, 1) for task in chat.failures.values()), status)


def stdin_lines() -> Iterator[str]:
    """Raises `UsageError` for input that is no text, or has a line too long to be a prompt."""
    if sys.stdin is None:
        return
    try:
        # Not through sys.stdin, whose lock a thread that is still reading would hold at the exit.
        source = io.BufferedReader(io.FileIO(sys.stdin.fileno(), closefd=False))
        text = io.TextIOWrapper(source, json.detect_encoding(source.peek(4)[:4]), "surrogateescape")
        while line := text.readline(MAX_PROMPT + 2):
            if len(line := line.removesuffix("\n")) > MAX_PROMPT:
                raise UsageError(f"A line has more than {MAX_PROMPT:,} characters. Put it in a file instead.")
            line.encode()  # only now, so that the good lines before a bad one are all served
            yield line
    except OSError as error:
        raise UsageError(f"Stdin cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError("Stdin is not UTF-8 text. Convert it, with iconv for one.") from None
