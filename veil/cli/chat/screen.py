"""The terminal: finished rows go to its own scrollback, and a few live ones stay around the editor."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

import anyio
from prompt_toolkit.application import Application
from prompt_toolkit.data_structures import Size
from prompt_toolkit.filters import Condition, has_completions, is_searching
from prompt_toolkit.formatted_text import ANSI, AnyFormattedText
from prompt_toolkit.input import Input
from prompt_toolkit.layout import (
    AnyContainer,
    BufferControl,
    ConditionalContainer,
    Dimension,
    FormattedTextControl,
    HSplit,
    Layout,
    Window,
)
from prompt_toolkit.layout.menus import CompletionsMenuControl
from prompt_toolkit.layout.processors import AfterInput, ConditionalProcessor
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.styles import Style
from prompt_toolkit.widgets import SearchToolbar

from veil.cli.chat.editor import Editor

_FRAME_SECONDS = 0.04
_EDITOR_ROWS, _MENU_ROWS = 12, 8
_FRAME_ROWS = 4
"""Two rules, the status line, and the top row, from which tmux 3.3 erases into its scrollback."""
_STYLE = {
    "faint": "dim",
    "prompt": "ansicyan bold",
    "completion-menu": "bg:default fg:default",
    "completion-menu.completion.current": "bg:default fg:ansicyan bold reverse",
    "completion-menu.meta.completion": "bg:default fg:default dim",
    "completion-menu.meta.completion.current": "bg:default fg:default nodim",
}


class _Frames(Vt100_Output):
    """Sends each frame in one write, so that nothing flickers, and outlives a terminal that has closed."""

    holding = False

    def __init__(self, stream: TextIO) -> None:
        def size() -> Size:
            columns = rows = 0
            with suppress(OSError):
                columns, rows = os.get_terminal_size(stream.fileno())
            return Size(rows or 24, columns or 80)

        super().__init__(stream, size, os.environ.get("TERM"), enable_bell=False, enable_cpr=False)

    def flush(self) -> None:
        if not self.holding:
            with suppress(OSError):
                super().flush()


class Screen:
    """Rows are strings from `ansi.ansi`. Nothing here needs rich, so the first prompt comes sooner."""

    def __init__(self, editor: Editor, keyboard: Input | None = None, stream: TextIO | None = None) -> None:
        self.editor = editor
        self.live: Callable[[], list[str]] = list
        """The rows above the editor, of which the last that fit are shown."""
        self.status: Callable[[], str] = lambda: "Starting…"
        self.placeholder: Callable[[], str] = lambda: "Type a message, or /help"
        self.shown = anyio.Event()
        self._finished: list[str] = []
        self._live: list[str] = []
        self._output = _Frames(stream or sys.stdout)
        self._app = Application[None](
            self._layout(),
            Style.from_dict(_STYLE),
            include_default_pygments_style=False,
            key_bindings=editor.bindings(),
            color_depth=ColorDepth.MONOCHROME if os.environ.get("NO_COLOR") else ColorDepth.ANSI_COLORS_ONLY,
            erase_when_done=True,
            min_redraw_interval=_FRAME_SECONDS,
            before_render=self._before_frame,
            after_render=self._after_frame,
            input=keyboard,
            output=self._output,
        )
        self._app.ttimeoutlen, self._app.timeoutlen = 0.05, 0.3  # how long Esc waits to be part of a key
        keys = self._app.key_processor
        keys.before_key_press += lambda _: editor.key_pressed(bool(keys.input_queue))

    @property
    def width(self) -> int:
        return self._output.get_size().columns

    def print(self, *rows: str) -> None:
        """They are written with the next frame."""
        self._finished += rows
        self.redraw()

    def redraw(self) -> None:
        self._app.invalidate()

    def ring(self) -> None:
        self._output.write_raw("\a")
        self._output.flush()

    async def ask(self, rows: list[str]) -> str:
        return await self.editor.ask(rows, self.redraw)

    async def run(self) -> None:
        """Until it is cancelled, or the keyboard is gone. The terminal is then as it was found."""
        try:
            with suppress(EOFError):
                await self._app.run_async(handle_sigint=False, set_exception_handler=False)
        finally:
            self.flush()

    def flush(self) -> None:
        """Write the finished rows now. Only for when there is no editor on the screen."""
        rows, self._finished = self._finished, []
        self._output.write_raw("".join(f"{row}\r\n" for row in rows))
        self._output.flush()

    def _before_frame(self, _: object) -> None:
        # prompt-toolkit's own way to print leaves raw mode each time, and keys typed just then are mangled.
        self._output.holding = True
        if self._finished:
            self._app.renderer.erase()
            self.flush()
        buffer = self.editor.buffer
        typed = min(_EDITOR_ROWS, buffer.document.line_count + len(buffer.text) // self.width)
        taken = _FRAME_ROWS + typed + len(self.editor.rows()) + _MENU_ROWS * bool(buffer.complete_state)
        room = self._output.get_size().rows - taken
        self._live = self.live()[-max(1, room) :]

    def _after_frame(self, _: object) -> None:
        self._output.holding = False
        self._output.flush()
        self.shown.set()

    def _layout(self) -> Layout:
        editor, search = self.editor, SearchToolbar(ignore_case=True)
        placeholder = ConditionalProcessor(
            AfterInput(lambda: self.placeholder(), "class:faint"),
            Condition(lambda: not editor.buffer.text and editor.question is None) & ~is_searching,
        )
        line = Window(
            BufferControl(
                editor.buffer, [placeholder], search_buffer_control=search.control, preview_search=True
            ),
            height=Dimension(min=1, max=_EDITOR_ROWS),
            wrap_lines=True,
            dont_extend_height=True,
            get_line_prefix=self._prefix,
        )
        menu = Window(
            CompletionsMenuControl(),
            height=Dimension(max=_MENU_ROWS),
            dont_extend_width=True,
            dont_extend_height=True,
        )
        parts: list[AnyContainer] = [
            _rows(lambda: self._live),
            Window(char="─", style="class:faint", height=Dimension(max=1, preferred=1)),
            _rows(editor.rows),
            line,
            search,
            ConditionalContainer(menu, has_completions),
            Window(char="─", style="class:faint", height=Dimension(max=1, preferred=1)),
            _rows(lambda: [editor.hint or self.status()]),
            Window(height=Dimension(preferred=0)),
        ]
        return Layout(HSplit(parts), line)

    def _prefix(self, line: int, wraps: int) -> AnyFormattedText:
        return [("class:prompt", "  " if line or wraps else "> " if self.editor.question is None else "? ")]


def _rows(rows: Callable[[], list[str]]) -> ConditionalContainer:
    control = FormattedTextControl(lambda: ANSI("\n".join(rows())))
    return ConditionalContainer(Window(control, dont_extend_height=True), Condition(lambda: bool(rows())))
