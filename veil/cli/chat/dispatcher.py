"""What becomes of each line typed in a terminal: it runs, steers the running turn, or waits its turn."""

import time
from collections import deque

import anyio
from anyio.abc import TaskGroup
from rich.text import Text

from veil.cli.chat import commands
from veil.cli.chat.ansi import ansi
from veil.cli.chat.asking import Dialogs
from veil.cli.chat.chat import Chat
from veil.cli.chat.mentions import Files
from veil.cli.chat.screen import Screen
from veil.cli.chat.transcript import Transcript
from veil.core.errors import UsageError

_TICK_SECONDS = 0.1


class Dispatcher:
    def __init__(
        self, chat: Chat, screen: Screen, transcript: Transcript, dialogs: Dialogs, waiting: deque[str]
    ) -> None:
        self._chat, self._screen, self._transcript, self._dialogs = chat, screen, transcript, dialogs
        self._waiting = waiting
        self._arrived = anyio.Event()
        self._main: anyio.CancelScope | None = None
        """Of the line that is being served."""
        self._asides: list[anyio.CancelScope] = []
        self._since = 0.0
        screen.live, screen.status = self._live, self._status
        screen.editor.completions.files = Files(chat.session.config.cwd)
        screen.editor.completions.following = lambda words: commands.following(chat, words)

    async def serve(self) -> None:
        """Until the user leaves."""
        editor = self._screen.editor
        async with anyio.create_task_group() as group:
            editor.submit, editor.interrupt = lambda line: self._take(line, group), self._interrupt
            idle = self._screen.placeholder()
            self._screen.placeholder = lambda: "Type to steer" if self._chat.session.turn else idle
            group.start_soon(self._tick)
            self._remember()
            if editor.buffer.text.startswith("/"):  # typed before the commands were known
                editor.buffer.start_completion()
            self._screen.redraw()
            while not self._chat.leaving:
                if self._waiting:
                    await self._serve(self._waiting.popleft())
                else:
                    await self._arrived.wait()
                    self._arrived = anyio.Event()
            group.cancel_scope.cancel()

    def _take(self, line: str, group: TaskGroup) -> None:
        self._remember()
        parsed = commands.parse(line)
        command = commands.COMMANDS.get(parsed[0]) if parsed else None
        is_users = commands.is_users(self._chat, line)
        if self._main is not None and parsed and not is_users and (command is None or command.anytime):
            group.start_soon(self._serve_aside, line)
        elif parsed or is_users or not self._steer(line):
            self._waiting.append(line)
            self._arrived.set()

    def _steer(self, line: str) -> bool:
        """Not past waiting lines, which may change the session, nor with images, which it would lose."""
        try:
            if self._waiting or self._chat.pictures(line) or not self._chat.session.steer(line):
                return False
        except UsageError as error:
            self._transcript.remark(str(error), "red")
        else:
            self._transcript.steering.append(line)
        return True

    async def _serve(self, line: str) -> None:
        self._transcript.echo(line)
        self._since = time.monotonic()
        try:
            with anyio.CancelScope() as self._main:
                await commands.perform(self._chat, line)
            if self._main.cancelled_caught:
                self._transcript.remark("Interrupted.", "yellow")
        finally:
            self._main = None
            self._transcript.settle()
            self._screen.redraw()
        completions, cwd = self._screen.editor.completions, self._chat.session.config.cwd
        if completions.files.cwd != cwd:
            completions.files = Files(cwd)

    async def _serve_aside(self, line: str) -> None:
        self._transcript.echo(line)
        with anyio.CancelScope() as scope:
            self._asides.append(scope)
            await commands.perform(self._chat, line)
        self._asides.remove(scope)
        self._screen.redraw()
        if self._chat.leaving:
            self._screen.editor.leave()

    def _interrupt(self) -> bool:
        for scope in self._asides:
            scope.cancel()
        if self._chat.session.turn is not None:
            self._chat.session.interrupt()  # unlike a cancellation, this lets the turn report its end
        elif self._main is not None:
            self._main.cancel()
        if self._waiting:
            self._waiting.clear()
            self._transcript.remark("What was waiting is dropped. The Up key brings it back.")
        return self._main is not None or bool(self._asides)

    def _remember(self) -> None:
        self._screen.editor.history.save(self._chat.session.config.redactor())

    async def _tick(self) -> None:
        while True:
            await anyio.sleep(_TICK_SECONDS)
            if (self._main is not None or self._asides) and not self._dialogs.open:
                self._screen.redraw()

    def _live(self) -> list[str]:
        working = self._main is not None and not self._dialogs.open
        activity = "Working" if working else "Asking" if self._asides else None
        return self._transcript.live(activity, self._since, list(self._waiting))

    def _status(self) -> str:
        fields = self._chat.status.fields(self._screen.width)
        return ansi(Text.assemble((" · ", "dim")).join(Text(text, style) for text, style in fields))
