"""Replacing text so that every other byte stays. Pure.

Texts here are decoded with `surrogateescape`, so they encode back to the very same bytes.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable

from veil.core.diffs import align, split_lines
from veil.core.errors import ToolError
from veil.core.redaction import MARK

GROWTH_CHARACTERS = 32 << 20
_NEARBY = 10_000
"""How far to look for a line end to copy."""

_LOOKALIKES = str.maketrans(
    dict.fromkeys("\u2018\u2019\u201a\u2032", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u2033", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u200b\u200c\u200d\u2060\ufeff\xad", "")
)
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


def restore_hidden(before: str, after: str, redact: Callable[[str], str]) -> str:
    """`after`, which a model wrote, with the keys and the bytes that it saw only as marks in `before`."""
    if MARK not in after and "\ufffd" not in after:
        return after

    def as_seen(line: str) -> str:
        return redact(line).encode(errors="surrogateescape").decode(errors="replace")

    originals: defaultdict[str, list[str]] = defaultdict(list)
    for line in re.split(r"\r?\n", before.removeprefix("\ufeff")):
        if MARK in (seen := as_seen(line)) or "\ufffd" in seen:
            originals[seen].append(line)
    pieces = re.split(r"(\r?\n|^\ufeff)", after)
    kept = Counter(pieces)
    gone = [
        line for seen, lines in originals.items() if seen not in kept for line in lines if line not in kept
    ]
    changed = [
        i for i, piece in enumerate(pieces) if piece not in originals and (MARK in piece or "\ufffd" in piece)
    ]
    for index, piece in enumerate(pieces):
        if lines := originals.get(piece):
            if kept[piece] != len(lines) and len(set(lines)) > 1:
                raise _unclear()
            lines.append(lines.pop(0))
            pieces[index] = lines[-1]
    if gone and changed:
        if len(gone) > 1 or len(changed) > 1:
            raise _unclear()
        pieces[changed[0]] = _restored(gone[0], _with_key(gone[0], pieces[changed[0]], redact))
    return "".join(pieces)


def _with_key(original: str, changed: str, redact: Callable[[str], str]) -> str:
    start, *between = redact(original).split(MARK)
    if not between or MARK not in changed:
        return changed
    if len(between) > 1 or changed.count(MARK) > 1:
        raise _unclear()
    return changed.replace(MARK, original[len(start) : len(original) - len(between[0])])


def _unclear() -> ToolError:
    return ToolError(
        f"The file holds keys or bytes that you see as {MARK} or \ufffd, and it is unclear which belongs "
        "where, so nothing was changed. Use edit_file on text that leaves them out."
    )


def difference(given: str, actual: str) -> str:
    """How two texts that look alike differ, as a sentence. Empty if they differ in more than their looks."""
    if given == actual or _plain(given).casefold() != _plain(actual).casefold():
        return ""
    if given.casefold() == actual.casefold():
        return "They differ in upper and lower case."
    same = next(i for i in range(len(given) + 1) if given[i : i + 1] != actual[i : i + 1])
    return f"It has {_named(actual[same : same + 1])} where you wrote {_named(given[same : same + 1])}."


def _named(character: str) -> str:
    if not character:
        return "nothing"
    return f"{character!r} (U+{ord(character):04X} {unicodedata.name(character, 'CONTROL')})"


def _plain(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFKC", text.translate(_LOOKALIKES))


def _not_found(text: str, old: str) -> str:
    """It quotes nothing of the file beyond one character, so a right to edit is no right to read."""

    def squeezed(part: str) -> str:
        return "".join(part.split())

    if old.strip() and squeezed(old) in squeezed(text) and _plain(old) not in _plain(text):
        return "old_string differs from the file in its spaces, tabs or line breaks. Copy it exactly."
    if re.match(r" *\d+\t", old) and squeezed(re.sub(r"(?m)^ *\d+\t", "", old)) in squeezed(text):
        return "old_string has the line numbers of read_file in it. Leave them out."
    lines, wanted = text.replace("\r\n", "\n").split("\n"), old.split("\n")
    folded = _plain("\n".join(lines)).casefold()
    if (at := folded.find(_plain(old).casefold())) >= 0:
        first = folded.count("\n", 0, at)
        for number, (line, given) in enumerate(zip(lines[first:], wanted, strict=False), first + 1):
            if given not in line:
                return f"old_string nearly matches line {number}. {_unlike(line, given)} Copy it exactly."
    for count in range(min(len(wanted) - 1, 50), 0, -1):
        start = "\n".join(wanted[:count]).casefold() + "\n"
        if start.strip() and folded.count(start) == 1:
            number = folded.count("\n", 0, folded.find(start)) + count + 1
            return (
                f"old_string is not in the file. It matches until its line {count + 1}, which differs from "
                f"line {number} of the file. Read that part again."
            )
    return "old_string is not in the file. Read the file again and copy the text without the line numbers."


def _unlike(line: str, given: str) -> str:
    at = _plain(line).casefold().find(_plain(given).casefold())
    # Plain text can be shorter or longer than what it stands for, so the place is only near `at`.
    starts = sorted(range(max(at - 8, 0), at + 9), key=lambda start: abs(start - at))
    sizes = sorted(range(max(len(given) - 8, 1), len(given) + 9), key=lambda size: abs(size - len(given)))
    found = (difference(given, line[start : start + size]) for start in starts for size in sizes)
    return next(filter(None, found), "It differs in characters that look alike.")
