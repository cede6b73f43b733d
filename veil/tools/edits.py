"""Replacing text so that every other byte stays. Pure.

Texts here are decoded with `surrogateescape`, so they encode back to the very same bytes.
"""

import re

from veil.core.diffs import align, split_lines
from veil.core.errors import ToolError

GROWTH_CHARACTERS = 32 << 20
_NEARBY = 10_000
"""How far to look for a line end to copy."""

_UNDECODED = "[\udc80-\udcff\ufffd]"
_LINE_END = r"(?:\r\n|(?<!\r)\n)"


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
    original, wanted = split_lines(match[0]), split_lines(new)
    pieces: list[str] = []
    for kind, start, stop, new_start, new_stop in align(split_lines(old), wanted):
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
