"""Keeps a write from destroying text that the model has not seen, whichever engine's tool makes it."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from veil.core.diffs import in_form_of
from veil.core.errors import ToolError
from veil.core.messages import Message
from veil.core.redaction import MARK

_LARGEST = 32 << 20
_NUMBER = re.compile(r"^ *\d+[\t→]", re.MULTILINE)

_Stamp = tuple[int, int, int]


def _stamp(path: str) -> _Stamp | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (every read passes here, and `pathlib` costs more)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Sightings:
    """The state of each file, by its real path, when a session last read or wrote it."""

    def __init__(self) -> None:
        self._stamps: dict[str, _Stamp | None] = {}

    def note(self, path: str) -> None:
        self._stamps[path] = _stamp(path)

    def has_changed(self, path: str) -> bool:
        return path in self._stamps and self._stamps[path] != _stamp(path)

    def check_overwrite(
        self, path: str, content: str, messages: Sequence[Message], redact: Callable[[str], str]
    ) -> None:
        """Raises `ToolError` if the file has changed, or would lose a line that is not in the session.

        The second test needs no state, so it holds after a resume, and for a file that was read in part.
        """
        file = Path(path)
        if not (file.is_file() and os.access(file, os.R_OK)):
            return
        if self.has_changed(path):
            raise ToolError("The file has changed since you read it, so nothing was written. Read it again.")
        advice = "Read it first, use edit_file, or delete the file if none of it is wanted."
        if file.stat().st_size > _LARGEST:
            raise ToolError(f"Nothing was written: you have not seen all of this large file. {advice}")
        lines = _lines(redact(file.read_bytes().decode(errors="replace")))
        lost = set(lines) - {"", *_lines(content)}
        for text in _texts(messages):
            if not lost:
                return
            lost.difference_update(_lines(text), _lines(_NUMBER.sub("", text)))
        if lost:
            first = next(number for number, line in enumerate(lines, 1) if line in lost)
            raise ToolError(
                f"Nothing was written: the file would lose text that you have not seen, from line {first}. "
                + advice
            )


def fit_for_twin(path: str, content: str, redact: Callable[[str], str]) -> str:
    """What a CLI's own tool must write, to keep what Veil's would. Raises `ToolError` if it cannot.

    Such a tool writes what it is given, and knows nothing of the marks that the model saw for keys and bytes.
    """
    file, data = Path(path), b""
    with suppress(OSError):  # which the tool will meet too, and explain
        data = file.read_bytes() if file.is_file() and file.stat().st_size <= _LARGEST else b""
    before = data.decode(errors="replace")
    if (MARK in content and redact(before) != before) or ("\ufffd" in content and before.encode() != data):
        raise ToolError(
            f"Nothing was written: the file would lose keys or bytes that you see as {MARK} or \ufffd. "
            "Use edit_file on text that leaves them out."
        )
    return in_form_of(before, content)[0]


def _lines(text: str) -> list[str]:
    return [line.strip().lstrip("\ufeff") for line in text.split("\n")]


def _texts(messages: Sequence[Message]) -> Iterator[str]:
    """What the model was shown or wrote itself, latest first."""
    for message in reversed(messages):
        yield message.text
        for call in message.calls:
            yield from (value for value in call.arguments.values() if isinstance(value, str))
        for result in message.results:
            yield result.text
            yield "\n".join(line[1:] for line in (result.diff or "").split("\n") if line.startswith("+"))
