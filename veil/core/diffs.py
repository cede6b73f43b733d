"""Reading the unified diff of one file."""

import re
from typing import NamedTuple

_HUNK = re.compile(r"^@@ -(\d+)(?:,\d+)? \+\d+(?:,\d+)? @@.*\n", re.MULTILINE)
_LINE = re.compile(r"^([-+ ])(.*\n)(\\ No newline.*\n?)?", re.MULTILINE)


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
