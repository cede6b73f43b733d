"""The line that the user types in, and what each key does there."""

import re
import time
from collections.abc import Callable

import anyio
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import ThreadedCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.key_binding import ConditionalKeyBindings, KeyBindings, KeyBindingsBase, KeyPressEvent
from prompt_toolkit.keys import Keys

from veil.cli.chat.completion import Completions
from veil.cli.chat.history import PrivateHistory

QUIET_SECONDS = 0.5
"""How long no key must have come before a question takes the keyboard."""

_FOLDED_LINES, _FOLDED_CHARACTERS = 12, 2000
_UNDECODED = re.compile("[\udc80-\udcff]")
_FOLDED = re.compile(r"\[paste \d+: [\d,]+ \w+\]")


class Editor:
    """Its owner sets the three callbacks."""

    def __init__(self, history: PrivateHistory, completions: Completions) -> None:
        self.history, self.completions = history, completions
        self.buffer = Buffer(
            history=history,
            completer=ThreadedCompleter(completions),
            complete_while_typing=Condition(lambda: self.question is None),
        )
        self.submit: Callable[[str], None] = lambda text: None
        self.interrupt: Callable[[], bool] = lambda: False
        """False if nothing was running."""
        self.leave: Callable[[], object] = lambda: None
        self.question: list[str] | None = None
        """The rows of the question that has the keyboard."""
        self.hint = ""
        """Shown until the next key."""
        self._answer: Callable[[str], None] = lambda text: None
        self._last_key = 0.0
        self._pastes: dict[str, str] = {}

    def key_pressed(self) -> None:
        self._last_key, self.hint = time.monotonic(), ""

    def offer(self, text: str) -> None:
        """Put text in the line, unless something is typed there."""
        if not self.buffer.text:
            self.buffer.document = Document(self._fold(text))

    async def ask(self, rows: list[str], redraw: Callable[[], None]) -> str:
        """The next line that is entered. Ask one question at a time.

        Until the keyboard has been quiet, keys belong to the message that is being typed. That message is
        then put aside, so nothing that was typed before the question showed can be part of the answer.
        """
        since = time.monotonic()
        while (left := max(since, self._last_key) + QUIET_SECONDS - time.monotonic()) > 0:
            await anyio.sleep(left)
        draft, answers, answered = self.buffer.document, list[str](), anyio.Event()

        def answer(text: str) -> None:
            answers.append(text)
            put_back()
            answered.set()

        def put_back() -> None:
            if self.question is not None:
                self.question = None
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
        keys.add("tab")(self._tab)
        keys.add("c-c")(self._control_c)
        keys.add("escape")(self._escape)
        keys.add("c-d", filter=Condition(lambda: not buffer.text))(lambda event: self.leave())
        keys.add("c-z")(lambda event: event.app.suspend_to_background())
        keys.add("c-l")(_clear)
        keys.add(Keys.BracketedPaste)(self._paste)
        return ConditionalKeyBindings(keys, has_focus(buffer))

    def _enter(self, event: KeyPressEvent) -> None:
        buffer, state = self.buffer, self.buffer.complete_state
        if state and state.current_completion and state.current_completion.text.startswith("@"):
            buffer.complete_state = None
            buffer.insert_text("" if state.current_completion.text.endswith("/") else " ")
        elif buffer.document.char_before_cursor == "\\" and buffer.cursor_position:
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        elif buffer.text.strip():
            text = _FOLDED.sub(lambda found: self._pastes.get(found[0], found[0]), buffer.text)
            if _UNDECODED.search(text):
                self.hint = "That is not UTF-8. Check the terminal's encoding."
            elif self.question is not None:
                self._answer(text)
            else:
                self.history.add(buffer.text, text)
                buffer.reset()
                self.submit(text)

    def _tab(self, event: KeyPressEvent) -> None:
        state = self.buffer.complete_state
        if state is None:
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
