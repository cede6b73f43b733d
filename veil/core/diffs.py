"""Writing and reading the unified diff of one file. Pure."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import groupby
from typing import NamedTuple

DIFF_CHARACTERS = 200_000
_ALIGNED_LINES = 4000
"""Aligning lines takes quadratic time. A longer stretch is compared line against line, or not at all."""
_CONTEXT = 3
_HUNK = re.compile(r"^@@ -(\d+)(?:,\d+)? \+\d+(?:,\d+)? @@.*\n", re.MULTILINE)
_LINE = re.compile(r"^([-+ ])(.*\n)(\\ No newline.*\n?)?", re.MULTILINE)

_Span = tuple[str, int, int, int, int]


class Hunk(NamedTuple):
    line: int
    """Where it starts in the old file, from 1. Zero if that was empty."""
    old: str
    new: str
    text: str
    """As the diff has it."""


def hunks(diff: str) -> list[Hunk]:
    headers = list(_HUNK.finditer(diff))
    ends = [header.start() for header in headers[1:]] + [len(diff)]
    found = []
    for header, end in zip(headers, ends, strict=False):
        lines = [
            (sign, text.removesuffix("\n") if unterminated else text)
            for sign, text, unterminated in _LINE.findall(diff, header.end(), end)
        ]
        old = "".join(text for sign, text in lines if sign != "+")
        new = "".join(text for sign, text in lines if sign != "-")
        found.append(Hunk(int(header[1]), old, new, diff[header.start() : end]))
    return found


def unified(name: str, before: str | None, after: str | None) -> str:
    """A unified diff. None stands for no file."""
    old, new = split_lines(before or ""), split_lines(after or "")
    lines = [f"--- {'/dev/null' if before is None else name}\n+++ {'/dev/null' if after is None else name}\n"]
    for hunk in _grouped(align(old, new)):
        lines.append(f"@@ -{_range(hunk[0][1], hunk[-1][2])} +{_range(hunk[0][3], hunk[-1][4])} @@\n")
        for kind, start, stop, new_start, new_stop in hunk:
            lines += _marked(" " if kind == "equal" else "-", old[start:stop])
            lines += _marked("+", [] if kind == "equal" else new[new_start:new_stop])
    text = "".join(lines)
    if len(text) > DIFF_CHARACTERS:
        return f"{text[:DIFF_CHARACTERS]}\n[{len(text) - DIFF_CHARACTERS:,} more characters of diff]\n"
    return text


def in_form_of(before: str, after: str) -> tuple[str, str]:
    """`after` with the CRLF and the byte order mark of `before`, and in words what that added.

    Text that has a CR of its own keeps its line ends.
    """
    kept = []
    if "\r" not in after and "\n" in after and 2 * before.count("\r\n") > before.count("\n"):
        after = after.replace("\n", "\r\n")
        kept.append("CRLF line ends")
    if before.startswith("\ufeff") and not after.startswith("\ufeff"):
        after = f"\ufeff{after}"
        kept.append("byte order mark")
    return after, " and ".join(kept)


def split_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, this agrees with read_file and git on where a line ends."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def align(old: list[str], new: list[str]) -> list[_Span]:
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


def _grouped(spans: list[_Span]) -> Iterator[list[_Span]]:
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
