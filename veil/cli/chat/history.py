"""What the user has typed before, in a file that only they can read."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from prompt_toolkit.history import History

KEPT_BYTES = 1_000_000
LONGEST_ENTRY = 20_000
"""Characters. A longer entry is remembered only until the chat ends."""


class PrivateHistory(History):
    """One JSON string a line. A history that cannot be read or written is no reason to stop a chat."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._unsaved: list[str] = []

    def load_history_strings(self) -> Iterable[str]:
        for line in reversed(self._newest().splitlines()):
            with suppress(ValueError):
                if line.startswith(b'"'):
                    yield json.loads(line)

    def add(self, typed: str, sent: str) -> None:
        """This chat recalls it as typed, with its pastes folded. Later ones get what was sent."""
        if self.get_strings()[-1:] != [typed]:
            self.append_string(typed)
            if len(sent) <= LONGEST_ENTRY:
                self._unsaved.append(sent)

    def store_string(self, string: str) -> None:
        """That is left to `save`, since the keys to blank out are not known at the first prompt."""

    def save(self, redact: Callable[[str], str]) -> None:
        entries, self._unsaved = self._unsaved, []
        with suppress(OSError), open(self._path, "ab", 0, opener=_private) as file:
            os.fchmod(file.fileno(), 0o600)
            kept = b""
            if file.tell() > 2 * KEPT_BYTES:
                kept = self._newest()
                file.truncate(0)
            # One write, so that the entries of two chats never mix.
            file.write(kept + "".join(json.dumps(redact(entry)) + "\n" for entry in entries).encode())

    def _newest(self) -> bytes:
        with suppress(OSError), self._path.open("rb") as file:
            if file.seek(max(0, file.seek(0, os.SEEK_END) - KEPT_BYTES)):
                file.readline(KEPT_BYTES)
            return file.read(KEPT_BYTES)
        return b""


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
