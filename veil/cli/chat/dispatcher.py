"""What becomes of each line typed in a terminal, which runs, steers the turn or waits, and of shortcuts."""

import time
from collections import deque
from contextlib import suppress
from functools import partial

import anyio
from anyio.abc import TaskGroup
from rich.text import Text

from veil.cli.chat import commands
from veil.cli.chat.ansi import ansi, styled
from veil.cli.chat.asking import Dialogs
from veil.cli.chat.chat import Chat
from veil.cli.chat.completion import is_shell
from veil.cli.chat.editor import Shortcut
from veil.cli.chat.mentions import Files
from veil.cli.chat.screen import Screen
from veil.cli.chat.transcript import Transcript
from veil.core.errors import StoreError, UsageError, VeilError
from veil.core.messages import ToolCall, ToolResult
from veil.core.sessions import new_id
from veil.core.tasks import PermissionMode
from veil.runtime import asides
from veil.tools import sandbox

_TICK_SECONDS = 0.1
_PLAN_SECONDS = 2
_AWAY_SECONDS = 5
"""With no key for this long, the user may be looking elsewhere when a turn ends."""
_CYCLE: tuple[PermissionMode, ...] = "default", "acceptEdits", "plan"


class _Queued(str):
    """A message that waits by the user's wish, so later ones may steer past it."""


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
        self._modes = _CYCLE
        self._cycling = anyio.Lock()
        self._sandbox_offered = False
        self._drawn = ""
        """The status line as the screen has it."""
        chat.pick = dialogs.pick
        screen.live, screen.status = self._live, self._status
        screen.editor.completions.files = Files(chat.session.config.cwd)
        screen.editor.completions.following = lambda words: commands.following(chat, words)

    async def serve(self) -> None:
        """Until the user leaves."""
        editor = self._screen.editor
        async with anyio.create_task_group() as group:
            editor.submit, editor.interrupt = lambda line: self._take(line, group), self._interrupt
            editor.queue, editor.is_busy = lambda line: self._wait(_Queued(line)), lambda: bool(self._main)
            idle = self._screen.placeholder()

            def shortcut(name: Shortcut) -> None:
                """prompt_toolkit would await a returned task, which raises once the user leaves."""
                group.start_soon(self._shortcut, name)

            def placeholder() -> str:
                if self._chat.session.turn:
                    return "Enter steers, Tab queues for later"
                return (
                    f"Enter runs {editor.suggestion}, or type something else" if editor.suggestion else idle
                )

            self._screen.placeholder, editor.shortcut = placeholder, shortcut
            group.start_soon(self._tick)
            group.start_soon(self._watch_plans)
            self._remember()
            if editor.buffer.text.startswith("/"):  # typed before the commands were known
                editor.buffer.start_completion()
            for name in editor.early:
                await self._shortcut(name)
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
        at_once = is_shell(line) or (parsed and not is_users and (command is None or command.anytime))
        if self._main is not None and at_once:
            group.start_soon(self._serve_aside, line)
        elif parsed or is_users or not self._steer(line):
            self._wait(line)

    def _wait(self, line: str) -> None:
        self._remember()
        self._waiting.append(line)
        self._arrived.set()

    def _steer(self, line: str) -> bool:
        """Not past waiting lines, which may change the session, nor with images, which it would lose."""
        behind = not all(isinstance(earlier, _Queued) for earlier in self._waiting)
        try:
            if behind or self._chat.pictures(line) or not self._chat.session.steer(line):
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
                await self._perform(line)
                await self._offer_sandbox()
            if self._main.cancelled_caught:
                self._transcript.remark("Interrupted.", "yellow")
        finally:
            self._main = None
            self._transcript.settle()
            self._screen.redraw()
        if not self._waiting and time.monotonic() - self._screen.editor.last_key >= _AWAY_SECONDS:
            self._screen.ring()
        completions, cwd = self._screen.editor.completions, self._chat.session.config.cwd
        if completions.files.cwd != cwd:
            completions.files = Files(cwd)

    async def _serve_aside(self, line: str) -> None:
        self._transcript.echo(line)
        with anyio.CancelScope() as scope:
            self._asides.append(scope)
            await self._perform(line)
        self._asides.remove(scope)
        self._screen.redraw()
        if self._chat.leaving:
            self._screen.editor.leave()

    async def _perform(self, line: str) -> None:
        async with self._cycling:  # a mode that was chosen before this line holds for it
            pass
        if is_shell(line):
            await self._run_in_shell(line[1:].strip())
        else:
            await commands.perform(self._chat, line)

    async def _run_in_shell(self, command: str) -> None:
        calls, call = self._transcript.calls, ToolCall(new_id(), "bash", {"command": command})
        entry, result = calls.start(call), None
        try:
            output = await asides.shell(self._chat.session, command, partial(calls.add_output, call.id))
            result = ToolResult(call.id, output.text, output.is_error)
        except VeilError as error:
            result = ToolResult(call.id, str(error), is_error=True)
        finally:
            result = result or ToolResult(call.id, entry.output, is_error=True)
            calls.finish(call, result)
            self._transcript.show(map(styled, result.text.splitlines()), "output")

    async def _shortcut(self, name: Shortcut) -> None:
        try:
            if name == "mode":
                await self._cycle_mode()
            elif name == "output":
                await self._expand()
            elif not self._dialogs.open:
                await self._dialogs.edit_line()
        except VeilError as error:
            self._transcript.remark(str(error), "red")
        self._screen.redraw()

    async def _cycle_mode(self) -> None:
        """It leads to `bypassPermissions` only in a chat that has been there."""
        async with self._cycling:
            if (mode := self._chat.status.mode) not in self._modes:
                self._modes = *_CYCLE, "bypassPermissions"
            following = self._modes[(self._modes.index(mode) + 1) % len(self._modes)]
            await self._chat.choose(permission_mode=following)

    async def _expand(self) -> None:
        """A question keeps the keyboard, so then it is the latest call."""
        calls = self._transcript.calls
        entries = {str(age): entry for age, entry in enumerate(reversed(calls.entries), 1)}
        if not entries:
            self._screen.editor.hint = "There has been no call yet."
        elif len(entries) == 1 or self._dialogs.open:
            self._transcript.expand(entries["1"])
        elif age := await self._dialogs.pick(
            "Show which call?", {n: calls.label(e) for n, e in entries.items()}
        ):
            self._transcript.expand(entries[age])

    async def _offer_sandbox(self) -> None:
        """Once, after a turn that asked about a command, unless the settings have decided."""
        if self._sandbox_offered or not self._dialogs.asked_about_commands:
            return
        self._sandbox_offered, config = True, self._chat.session.config
        undecided = "mode" not in config.settings.sandbox.model_fields_set and bool(config.project_folder)
        if undecided and await anyio.to_thread.run_sync(sandbox.available):
            self._transcript.remark(f"{sandbox.OFFER} /sandbox on turns it on for this project.")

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

    async def _watch_plans(self) -> None:
        """The figure ages, resets or is cleared while the chat is idle."""
        while True:
            await anyio.sleep(_PLAN_SECONDS)
            if any(self._chat.status.plans.values()):
                with suppress(StoreError):  # the next turn reports it
                    await self._chat.read_plans()
                if self._status_text() != self._drawn and not self._dialogs.open:
                    self._screen.redraw()

    def _live(self) -> list[str]:
        working = self._main is not None and not self._dialogs.open
        activity = "Working" if working else "Working" if self._asides and not self._dialogs.open else None
        return self._transcript.live(activity, self._since, list(self._waiting))

    def _status(self) -> str:
        self._drawn = self._status_text()
        return self._drawn

    def _status_text(self) -> str:
        self._chat.status.processes = sum(each.running for each in self._chat.session.tools.processes())
        fields = self._chat.status.fields(self._screen.width)
        return ansi(Text.assemble((" · ", "dim")).join(Text(text, style) for text, style in fields))
