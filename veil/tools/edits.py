"""Replacing text so that every other byte stays, and showing the change. Pure.

Texts here are decoded with `surrogateescape`, so they encode back to the very same bytes.
"""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import groupby

from veil.core.errors import ToolError

GROWTH_CHARACTERS = 32 << 20
DIFF_CHARACTERS = 200_000
_ALIGNED_LINES = 4000
"""Aligning lines takes quadratic time. A longer stretch is compared line against line, or not at all."""
_CONTEXT = 3
_NEARBY = 10_000
"""How far to look for a line end to copy."""

_UNDECODED = "[\udc80-\udcff\ufffd]"
_LINE_END = r"(?:\r\n|(?<!\r)\n)"

_Span = tuple[str, int, int, int, int]


def substitute(text: str, old: str, new: str, *, everywhere: bool) -> tuple[str, int]:
    """The text with `old` replaced, and how often it was.

    `old` is matched against the text as read_file shows it: a line feed also stands for CRLF, and a
    replacement character for bytes that are not UTF-8. Where either string has a CR, both are literal.
    """
    literal = "\r" in old + new or not ("\r" in text or "\ufffd" in old)
    pattern = re.compile(re.escape(old) if literal else _as_shown(old))
    first = pattern.search(text)
    if first is None:
        raise ToolError(_not_found(text, old))
    if not everywhere and (second := pattern.search(text, first.start() + 1)):
        one, other = (text.count("\n", 0, match.start()) + 1 for match in (first, second))
        raise ToolError(
            f"old_string occurs more than once, first on lines {one} and {other}. "
            "Add the lines around it to make it unique, or set replace_all."
        )
    if sum(len(new) - len(old) for _ in pattern.finditer(text)) > GROWTH_CHARACTERS:
        raise ToolError(f"The edit would add more than {GROWTH_CHARACTERS >> 20} MiB to the file.")
    return pattern.subn(lambda match: new if literal else _respelled(match, old, new), text)


def _as_shown(old: str) -> str:
    def piece(part: str) -> str:
        if part.startswith("\ufffd"):
            return f"(?<!{_UNDECODED}){_UNDECODED}+"
        return _LINE_END if part == "\n" else re.escape(part)

    return "".join(map(piece, re.split("(\n|\ufffd+)", old)))


def _respelled(match: re.Match[str], old: str, new: str) -> str:
    """`new` in the file's own spelling. The lines that it shares with `old` keep their bytes."""
    if "\n" not in new and "\ufffd" not in new:
        return new
    text = match.string
    end = text.find("\n", match.start(), match.start() + _NEARBY)
    end = end if end >= 0 else text.rfind("\n", max(0, match.start() - _NEARBY), match.start())
    line_end = "\r\n" if end > 0 and text[end - 1] == "\r" else "\n"
    original, wanted = _lines(match[0]), _lines(new)
    pieces: list[str] = []
    for kind, start, stop, new_start, new_stop in _align(_lines(old), wanted):
        before, after = "".join(original[start:stop]), "".join(wanted[new_start:new_stop])
        pieces.append(before if kind == "equal" else _restored(before, after.replace("\n", line_end)))
    return "".join(pieces)


def _restored(before: str, after: str) -> str:
    runs = re.findall(f"{_UNDECODED}+", before)
    if not runs or "\ufffd" not in after:
        return after
    if len(runs) != len(re.findall("\ufffd+", after)):
        raise ToolError(
            "The text has bytes that are not UTF-8, shown as \ufffd, and it is unclear which to keep. "
            "Make smaller edits that leave them out."
        )
    return re.sub("\ufffd+", lambda _: runs.pop(0), after)


def _not_found(text: str, old: str) -> str:
    if old.strip() and "".join(old.split()) in "".join(text.split()):
        return "old_string differs from the file in its spaces, tabs or line breaks. Copy it exactly."
    return "old_string is not in the file. Read the file again and copy the text without the line numbers."


def _lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, this agrees with read_file and git on where a line ends."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _align(old: list[str], new: list[str]) -> list[_Span]:
    """Spans as `SequenceMatcher.get_opcodes` gives them, in linear time when the change is local."""
    shorter = min(len(old), len(new))
    head = next((i for i in range(shorter) if old[i] != new[i]), shorter)
    tail = next((i for i in range(shorter - head) if old[-1 - i] != new[-1 - i]), shorter - head)
    old_stop, new_stop = len(old) - tail, len(new) - tail
    middle: list[_Span] = [("replace", head, old_stop, head, new_stop)]
    if max(old_stop, new_stop) - head <= _ALIGNED_LINES:
        spans = SequenceMatcher(None, old[head:old_stop], new[head:new_stop]).get_opcodes()
        middle = [(kind, a + head, b + head, c + head, d + head) for kind, a, b, c, d in spans]
    elif len(old) == len(new):
        middle = []
        for same, group in groupby(range(head, old_stop), lambda i: old[i] == new[i]):
            run = list(group)
            middle.append(("equal" if same else "replace", run[0], run[-1] + 1, run[0], run[-1] + 1))
    return [("equal", 0, head, 0, head), *middle, ("equal", old_stop, len(old), new_stop, len(new))]


def diff(name: str, before: str | None, after: str | None) -> str:
    """A unified diff. None stands for no file."""
    old, new = _lines(before or ""), _lines(after or "")
    lines = [f"--- {'/dev/null' if before is None else name}\n+++ {'/dev/null' if after is None else name}\n"]
    for hunk in _hunks(_align(old, new)):
        lines.append(f"@@ -{_range(hunk[0][1], hunk[-1][2])} +{_range(hunk[0][3], hunk[-1][4])} @@\n")
        for kind, start, stop, new_start, new_stop in hunk:
            lines += _marked(" " if kind == "equal" else "-", old[start:stop])
            lines += _marked("+", [] if kind == "equal" else new[new_start:new_stop])
    text = "".join(lines)
    if len(text) > DIFF_CHARACTERS:
        return f"{text[:DIFF_CHARACTERS]}\n[{len(text) - DIFF_CHARACTERS:,} more characters of diff]\n"
    return text


def _hunks(spans: list[_Span]) -> Iterator[list[_Span]]:
    hunk: list[_Span] = []
    for index, (kind, start, stop, new_start, new_stop) in enumerate(spans):
        between = 0 < index < len(spans) - 1
        if kind != "equal" or (between and stop - start <= 2 * _CONTEXT):
            hunk.append(spans[index])
            continue
        count = min(_CONTEXT, stop - start)
        if len(hunk) > 1:
            yield [*hunk, (kind, start, start + count, new_start, new_start + count)]
        hunk = [(kind, stop - count, stop, new_stop - count, new_stop)]


def _range(start: int, stop: int) -> str:
    return f"{start + (stop > start)},{stop - start}"


def _marked(mark: str, lines: list[str]) -> list[str]:
    return [
        mark + line + ("" if line.endswith("\n") else "\n\\ No newline at end of file\n") for line in lines
    ]
