"""The line that the user types in, and what each key does there."""

import re
import time
from collections.abc import Callable
from functools import partial
from typing import Literal

import anyio
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import ThreadedCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_completions, has_focus
from prompt_toolkit.input.ansi_escape_sequences import ANSI_SEQUENCES
from prompt_toolkit.key_binding import ConditionalKeyBindings, KeyBindings, KeyBindingsBase, KeyPressEvent
from prompt_toolkit.keys import Keys

from veil.cli.chat.completion import Completions, can_complete
from veil.cli.chat.history import PrivateHistory
from veil.cli.chat.picker import Picker

QUIET_SECONDS = 0.5
"""How long no key must have come before a question takes the keyboard."""

_FOLDED_LINES, _FOLDED_CHARACTERS = 12, 2000
_UNDECODED = re.compile("[\udc80-\udcff]")
_FOLDED = re.compile(r"\[paste \d+: [\d,]+ \w+\]")
_LOCKS = 0, 64, 128, 192
"""What Caps Lock and Num Lock add to a key's modifiers in kitty's protocol."""
_NEW_LINE = (
    # Shift, Alt or Ctrl-Shift with Enter: xterm's modifyOtherKeys, and the CSI u of kitty, iTerm2 and tmux.
    *(f"\x1b[27;{held};13~" for held in (2, 3, 4, 6)),
    *(f"\x1b[{key};{held + lock}u" for key in (13, 57414) for held in (2, 3, 4, 6) for lock in _LOCKS),
    "\x1bOM",  # Konsole
)
_ENTER = "\x1b[13u", "\x1b[13;5u"

Shortcut = Literal["mode", "output", "editor"]


class Editor:
    """Its owner sets the callbacks."""

    def __init__(self, history: PrivateHistory, completions: Completions) -> None:
        ANSI_SEQUENCES.update(dict.fromkeys(_NEW_LINE, (Keys.Escape, Keys.Enter)))
        ANSI_SEQUENCES.update(dict.fromkeys(_ENTER, Keys.Enter))
        self.history, self.completions = history, completions
        self.buffer = Buffer(
            history=history,
            completer=ThreadedCompleter(completions),
            complete_while_typing=Condition(lambda: self.question is None),
        )
        self.submit: Callable[[str], None] = lambda text: None
        self.queue: Callable[[str], None] = lambda text: None
        """For a message that is not to steer the running turn."""
        self.is_busy: Callable[[], bool] = lambda: False
        self.early: list[Shortcut] = []
        """Those that were pressed before anything could serve them."""
        self.shortcut: Callable[[Shortcut], None] = self.early.append
        self.interrupt: Callable[[], bool] = lambda: False
        """False if nothing was running."""
        self.leave: Callable[[], object] = lambda: None
        self.question: list[str] | None = None
        """The rows of the question that has the keyboard."""
        self.hint = ""
        """Shown until the next key."""
        self.suggestion = ""
        """What Enter sends from an empty line, until anything is sent."""
        self._answer: Callable[[str], None] = lambda text: None
        self._picker: Picker | None = None
        self.last_key = 0.0
        self._in_burst = self._more_to_come = False
        """Whether this key came in one read with the key before it, and with the one after it."""
        self._pastes: dict[str, str] = {}

    def key_pressed(self, more_to_come: bool) -> None:
        self.last_key, self.hint = time.monotonic(), ""
        self._in_burst, self._more_to_come = self._more_to_come, more_to_come

    @property
    def text(self) -> str:
        """The line, with its pastes unfolded."""
        return _FOLDED.sub(lambda found: self._pastes.get(found[0], found[0]), self.buffer.text)

    def rows(self) -> list[str]:
        """Of the question or the picker that has the keyboard."""
        if self._picker is None:
            return self.question or []
        self._picker.narrow(self.buffer.text)
        return self._picker.rows()

    def offer(self, text: str) -> None:
        """Put text in the line, unless something is typed there."""
        if not self.buffer.text:
            self.replace(text)

    def replace(self, text: str) -> None:
        self.buffer.document = Document(self._fold(text))

    async def pick(self, picker: Picker, redraw: Callable[[], None]) -> str | None:
        """None if the user leaves it."""
        self._picker = picker
        try:
            return await self._take_keyboard([], redraw) or None
        finally:
            self._picker = None

    async def ask(self, rows: list[str], redraw: Callable[[], None]) -> str:
        """The next line that is entered. Ask one question at a time.

        Until the keyboard has been quiet, keys belong to the message that is being typed. That message is
        then put aside, so nothing that was typed before the question showed can be part of the answer.
        """
        since = time.monotonic()
        while (left := max(since, self.last_key) + QUIET_SECONDS - time.monotonic()) > 0:
            await anyio.sleep(left)
        return await self._take_keyboard(rows, redraw)

    async def _take_keyboard(self, rows: list[str], redraw: Callable[[], None]) -> str:
        draft, answers, answered = self.buffer.document, list[str](), anyio.Event()

        def answer(text: str) -> None:
            answers.append(text)
            put_back()
            answered.set()

        def put_back() -> None:
            if self.question is not None:
                self.question = self._picker = None
                self.buffer.reset(Document(draft.text + self.buffer.text * (not answers)))
                redraw()

        self.buffer.reset()
        self.question, self._answer = rows, answer
        redraw()
        try:
            await answered.wait()
        finally:
            put_back()
        return answers[0]

    def bindings(self) -> KeyBindingsBase:
        keys, buffer = KeyBindings(), self.buffer
        keys.add("enter")(self._enter)
        keys.add("escape", "enter")(lambda event: buffer.insert_text("\n"))
        keys.add("escape", "c-j")(lambda event: buffer.insert_text("\n"))
        keys.add("c-j")(self._line_feed)
        keys.add("s-tab", filter=~has_completions)(lambda event: self.shortcut("mode"))
        keys.add("c-o")(lambda event: self.shortcut("output"))
        keys.add("c-g")(lambda event: self.shortcut("editor"))
        keys.add("c-x", "c-e")(lambda event: self.shortcut("editor"))
        keys.add("tab")(self._tab)
        keys.add("c-c")(self._control_c)
        keys.add("escape")(self._escape)
        keys.add("c-d", filter=Condition(lambda: not buffer.text))(lambda event: self.leave())
        keys.add("c-z")(lambda event: event.app.suspend_to_background())
        keys.add("c-l")(_clear)
        keys.add(Keys.BracketedPaste)(self._paste)
        picking = Condition(lambda: self._picker is not None)
        for key, by in ("up", -1), ("c-p", -1), ("s-tab", -1), ("down", 1), ("c-n", 1), ("tab", 1):
            keys.add(key, filter=picking)(partial(self._move, by))
        keys.add("c-o", filter=picking)(self._enter)
        keys.add("escape", filter=picking)(lambda event: self._answer(""))
        keys.add("c-c", filter=picking)(lambda event: self._answer(""))
        return ConditionalKeyBindings(keys, has_focus(buffer))

    def _move(self, by: int, event: KeyPressEvent) -> None:
        if self._picker is not None:
            self._picker.narrow(self.buffer.text)
            self._picker.move(by)

    def _line_feed(self, event: KeyPressEvent) -> None:
        """Pressed as a key, it is Ctrl-J or some terminals' Shift-Enter.

        At the end of a burst it is Enter: typed before the terminal was in raw mode, or sent by a program.
        """
        if self._in_burst and [press.key for press in event.previous_key_sequence] == [Keys.Enter]:
            return
        if self._picker is not None or (self._in_burst and not self._more_to_come):
            self._enter(event)
        else:
            self.buffer.insert_text("\n")

    def _enter(self, event: KeyPressEvent) -> None:
        buffer, state = self.buffer, self.buffer.complete_state
        if self._picker is not None:
            self._picker.narrow(buffer.text)
            if choice := self._picker.choice:
                self._answer(choice)
        elif state and state.current_completion and state.current_completion.text.startswith("@"):
            buffer.complete_state = None
            buffer.insert_text("" if state.current_completion.text.endswith("/") else " ")
        elif buffer.document.char_before_cursor == "\\" and buffer.cursor_position:
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        elif buffer.text.strip():
            self._send(self.submit)
        elif self.suggestion and self.question is None and not self.is_busy():
            self.replace(self.suggestion)
            self._send(self.submit)

    def _send(self, taker: Callable[[str], None]) -> None:
        if _UNDECODED.search(text := self.text):
            self.hint = "That is not UTF-8. Check the terminal's encoding."
        elif self.question is not None:
            self._answer(text)
        else:
            self.history.add(self.buffer.text, text)
            self.buffer.reset()
            self.suggestion = ""
            taker(text)

    def _tab(self, event: KeyPressEvent) -> None:
        state = self.buffer.complete_state
        is_message = self.question is None and state is None and not can_complete(self.buffer.document)
        if is_message and self.is_busy() and self.buffer.text.strip():
            self._send(self.queue)
        elif state is None:
            self.buffer.start_completion(select_first=True)
        elif len(state.completions) == 1:
            self.buffer.apply_completion(state.completions[0])
        else:
            self.buffer.complete_next()

    def _control_c(self, event: KeyPressEvent) -> None:
        if not self.interrupt():
            self.hint = "" if self.buffer.text else "Ctrl-D leaves."
            self.buffer.reset()

    def _escape(self, event: KeyPressEvent) -> None:
        if self.buffer.complete_state:
            self.buffer.cancel_completion()
        else:
            self.interrupt()

    def _paste(self, event: KeyPressEvent) -> None:
        self.buffer.insert_text(self._fold(event.data.replace("\r\n", "\n").replace("\r", "\n")))

    def _fold(self, text: str) -> str:
        """A long text stands in the line as a label, and is sent whole."""
        lines = text.rstrip("\n").count("\n") + 1
        if lines <= _FOLDED_LINES and len(text) <= _FOLDED_CHARACTERS:
            return text
        size = f"{lines:,} lines" if lines > 1 else f"{len(text):,} characters"
        label = f"[paste {len(self._pastes) + 1}: {size}]"
        self._pastes[label] = text
        return label


def _clear(event: KeyPressEvent) -> None:
    event.app.renderer.clear()
    event.app.output.write_raw("\r\n")  # `Screen` keeps off the top row
