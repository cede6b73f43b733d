"""A command's output as a terminal would leave it, in constant memory, with the part that is cut on disk."""

import codecs
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

END_CHARACTERS = 15_000
"""The most that a result shows of the start of the output, and of its end."""
SAVED_BYTES = 16 << 20

_ESCAPE = re.compile(r"\x1b(\[[0-?]{0,64}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,2048}(\x07|\x1b\\)|\(B|[78=>M])")
_LONGEST_LINE = 1 << 16
_LONGEST_KEY = 4096
_NEARBY = 200
"""How far a cut moves to reach the end of a line."""


def _drawn(text: str) -> str:
    """Without colours, and with only the last frame of each line that was drawn over."""
    if "\x1b" in text:
        text = _ESCAPE.sub("", text)
    if "\r" not in text:
        return text
    frames = ((line.rstrip("\r").rpartition("\r")[2], line.endswith("\r")) for line in text.split("\n"))
    return "\n".join(frame + "\r" * returned for frame, returned in frames)


class Capture:
    """Keys are redacted a line at a time, before any cut or write could split one."""

    def __init__(self, redact: Callable[[str], str], new_file: Callable[[], Path | None]) -> None:
        self._redact, self._new_file = redact, new_file
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._open_line = self._open_line_taken = ""
        self._head = self._tail = ""
        self._unread = self._lines = self._lines_taken = 0
        self._unsaved: list[str] | None = []
        """All the output, until it has a file."""
        self._file: Path | None = None
        self._saved_bytes = 0
        self._recent = self._unreported = ""

    def feed(self, data: bytes, *, last: bool = False) -> None:
        text = self._open_line + self._decoder.decode(data, last)
        end = len(text) if last else text.rfind("\n") + 1
        done, rest = self._redact(_drawn(text[:end])), text[end:]
        if len(rest) > _LONGEST_LINE:
            rest = self._redact(_drawn(rest))
            done, rest = done + rest[:-_LONGEST_KEY], rest[-_LONGEST_KEY:]
        self._open_line = rest
        if done:
            self._add(done)

    @property
    def recent(self) -> str:
        """The last few lines, whoever has read them."""
        return self._recent + self._prompt()

    def has_unread(self, text: str = "") -> bool:
        prompt = "" if (prompt := self._prompt()) == self._open_line_taken and not self._unread else prompt
        unread = self._head + self._tail + prompt
        return bool(unread) and text in unread

    def report(self) -> str:
        """The last of the lines that have come since the previous report."""
        text, self._unreported = self._unreported, ""
        return text

    def take(self, room: int) -> str:
        """What has come since the last time. A line that is still open is given again once it has grown."""
        if not self.has_unread():
            return ""
        self._open_line_taken = self._prompt()
        text, size = (
            self._head + self._tail + self._open_line_taken,
            self._unread + len(self._open_line_taken),
        )
        first_line, self._lines_taken = self._lines_taken + 1, self._lines
        self._head, self._tail, self._unread = "", "", 0
        if size <= (room := min(room, 2 * END_CHARACTERS)):
            return text
        head, tail = text[: room // 2], text[-(room // 2) :]
        head = head[: head.rfind("\n", -_NEARBY) + 1] or head
        tail = tail[tail.find("\n", 0, _NEARBY) + 1 :] or tail
        where = self._whereabouts(first_line + head.count("\n"))
        note = f"[{size - len(head) - len(tail):,} characters left out. {where}]"
        return "\n".join([head.removesuffix("\n"), note, tail])

    def _prompt(self) -> str:
        return self._redact(_drawn(self._open_line)).rstrip("\r")

    def _add(self, text: str) -> None:
        room = END_CHARACTERS - len(self._head)
        self._head += text[:room]
        self._tail = (self._tail + text[room:][-END_CHARACTERS:])[-END_CHARACTERS:]
        self._unread += len(text)
        self._lines += text.count("\n")
        self._recent = (self._recent + text[-2000:])[-2000:]
        self._unreported = (self._unreported + text[-4000:])[-4000:]
        if self._unsaved is None:
            self._write(text)
            return
        self._unsaved.append(text)
        self._saved_bytes += len(text)
        if self._saved_bytes > 2 * END_CHARACTERS:
            self._start_saving()

    def _start_saving(self) -> None:
        if self._unsaved is not None:
            text, self._unsaved, self._saved_bytes = "".join(self._unsaved), None, 0
            with suppress(OSError):  # a full disk must not fail the command
                self._file = self._new_file()
            self._write(text)

    def _write(self, text: str) -> None:
        if self._file is None or self._saved_bytes >= SAVED_BYTES:
            return
        try:
            with self._file.open("r+b") as file:  # not "a", which would bring back a file that was dropped
                file.seek(self._saved_bytes)
                self._saved_bytes += file.write(text.encode()[: SAVED_BYTES - self._saved_bytes])
        except OSError:
            self._file = None

    def _whereabouts(self, line: int) -> str:
        self._start_saving()
        if self._file is None:
            return "To see them, send the output to a file."
        bound = f" (the first {SAVED_BYTES >> 20} MiB)" if self._saved_bytes >= SAVED_BYTES else ""
        return f"They are saved in {self._file}{bound} for grep, or read_file with offset={line}."
