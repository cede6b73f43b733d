"""A chat in a terminal. The prompt comes first, and all that is slow to import is imported behind it."""

import signal
import sys
from collections import deque
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, TextIO

import anyio
from prompt_toolkit.input import Input

from veil.cli.chat.completion import Completions, is_shell
from veil.cli.chat.editor import Editor
from veil.cli.chat.history import PrivateHistory
from veil.cli.chat.screen import Screen
from veil.cli.flags import SessionFlags
from veil.cli.options import Common
from veil.cli.output import paint
from veil.cli.running import EXIT_STATUS, importing, stop_signals, working_folder
from veil.core.errors import VeilError, ungrouped
from veil.core.tasks import TurnOptions
from veil.core.wording import one_line
from veil.settings.places import find_home

if TYPE_CHECKING:
    from veil.cli.chat.chat import Chat


class Terminal:
    """`keyboard` and `stream` are the process's own unless they are given."""

    def __init__(self, keyboard: Input | None = None, stream: TextIO | None = None) -> None:
        self._editor = editor = Editor(PrivateHistory(find_home() / "history"), Completions(working_folder()))
        self._screen = Screen(editor, keyboard, stream)
        self._waiting = deque[str]()
        self._scope = anyio.CancelScope()
        self._left = False
        self._status = 0
        editor.submit, editor.interrupt, editor.leave = self._waiting.append, self._leave, self._leave
        self._screen.live = lambda: ["", *(f"  next: {one_line(line)}" for line in self._waiting)]

    async def run(
        self, common: Common, conversation: SessionFlags, options: TurnOptions, prompt: str | None = None
    ) -> int:
        """The exit status. Raises `VeilError` if the chat cannot begin."""
        self._screen.print(f"{paint('Veil', 'bold', sys.stdout)} in {one_line(str(working_folder()), 200)}")
        if prompt:  # only what is typed here runs in a shell
            self._waiting.append(f" {prompt}" if is_shell(prompt) else prompt)
        with ungrouped():
            async with anyio.create_task_group() as group:
                group.start_soon(self._watch_signals)
                group.start_soon(self._show)
                await self._converse(common, conversation, options)
                group.cancel_scope.cancel()
        return self._status

    async def _converse(self, common: Common, conversation: SessionFlags, options: TurnOptions) -> None:
        await self._screen.shown.wait()
        await anyio.to_thread.run_sync(_import_the_rest)
        from veil.app import open_runtime
        from veil.cli.chat.asking import Dialogs
        from veil.cli.chat.chat import Chat
        from veil.cli.chat.dispatcher import Dispatcher
        from veil.cli.chat.transcript import Transcript
        from veil.settings.loading import load

        transcript = Transcript(self._screen)
        dialogs = Dialogs(self._screen, transcript)
        cwd, trust = working_folder(), common.trust
        with self._until_left():
            if (config := load(cwd, settings_file=common.settings, trust=trust)).withheld:
                trust = await dialogs.trust(config)
        if self._left:
            return
        tell = partial(transcript.remark, style="yellow")
        async with open_runtime(cwd, common.settings, trust, tell=tell) as runtime:
            chat = Chat(runtime, transcript, options, dialogs)
            with self._until_left():
                await chat.enter(await conversation.session_id(runtime), conversation.agent)
                dispatcher = Dispatcher(chat, self._screen, transcript, dialogs, self._waiting)
                await _import_engines(chat, self._waiting)
                await dispatcher.serve()
            chat.farewell()

    def _until_left(self) -> anyio.CancelScope:
        """Leaving cancels only such a block, so that the runtime around it closes undisturbed."""
        self._scope = anyio.CancelScope()
        if self._left:
            self._scope.cancel()
        return self._scope

    def _leave(self) -> bool:
        self._left = True
        self._scope.cancel()
        return True

    async def _show(self) -> None:
        await self._screen.run()
        self._leave()

    async def _watch_signals(self) -> None:
        with anyio.open_signal_receiver(*stop_signals()) as signals:
            async for number in signals:
                if number == signal.SIGINT:  # from `kill`: in raw mode, Ctrl-C is only a key
                    self._editor.interrupt()
                else:
                    self._status = EXIT_STATUS["interrupted"]
                    self._leave()


def _import_the_rest() -> None:
    with importing():
        import_module("veil.app")
        import_module("veil.cli.chat.dispatcher")


async def _import_engines(chat: "Chat", waiting: deque[str]) -> None:
    """The first provider's, and those of its fallbacks for as long as nothing has been sent."""
    for index, route in enumerate(chat.session.chain(chat.options)):
        if index and waiting:
            return
        with suppress(VeilError):  # the turn that needs this engine will say so
            await chat.runtime.host.engine(route, chat.session.config.cwd)
