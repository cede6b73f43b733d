"""Markdown that is drawn as it arrives, in time linear in its length."""

import copy
import re

from rich.text import Text

from veil.cli.chat.ansi import styled, wrap
from veil.cli.chat.blocks import Code, Grid, inline

LONGEST_LINE = 1200
"""Characters of an unfinished line that are held. A longer one is drawn piece by piece."""

_FENCE = re.compile(r"( *)(`{3,}(?=[^`]*$)|~{3,}) *([\w+#.-]*)")
_HEADING = re.compile(r" {0,3}#{1,6} +")
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_QUOTE = re.compile(r" {0,3}(?:> ?){1,4}")
_ITEM = re.compile(r"( *)(?:[-*+]|(\d{1,9}[.)])) +")


class MarkdownStream:
    """`feed` and `close` return each finished row exactly once. `tail` previews the rest, which is bounded.

    A block parser cannot settle anything before the block ends, and one block may be the whole answer. So
    blocks are told apart line by line here, and a line break in the source stays one.
    """

    def __init__(self, width: int = 80) -> None:
        self.width = width
        self._line = ""
        self._block: Code | Grid | None = None
        self._open: tuple[Text, Text, Text] | None = None
        """Of a line that was cut: its unfinished last row, what leads that row, and what leads later ones."""
        self._mid_code = False
        self._in_list = False
        self._drawn = self._gap = False

    def feed(self, chunk: str) -> list[Text]:
        rows: list[Text] = []
        for start in range(0, len(chunk), LONGEST_LINE):
            *lines, self._line = (self._line + chunk[start : start + LONGEST_LINE]).split("\n")
            for line in lines:
                rows += self._take(line.removesuffix("\r"), whole=True)
            while len(self._line) > LONGEST_LINE:
                cut = self._cut()
                piece, self._line = self._line[:cut], self._line[cut:]
                rows += self._take(piece, whole=False)
        return rows

    def close(self) -> list[Text]:
        line, self._line = self._line, ""
        rows = self._take(line, whole=True) if line or self._open else []
        return rows + self._end_block()

    def tail(self) -> list[Text]:
        """What `close` would return now."""
        twin = copy.copy(self)
        twin._block = copy.copy(self._block)  # enough, since neither changes a field in place
        return twin.close()

    def _cut(self) -> int:
        """In code, where a row ends. In prose, after a space that is inside no code, bold or link."""
        if isinstance(self._block, Code):
            return LONGEST_LINE - LONGEST_LINE % self.width or LONGEST_LINE
        line, end = self._line, LONGEST_LINE
        while (end := line.rfind(" ", LONGEST_LINE // 2, end)) > 0:
            head = line[:end]
            if not (head.count("`") % 2 or head.count("**") % 2 or head.count("[") != head.count("]")):
                return end + 1
        return line.rfind(" ", LONGEST_LINE // 2, LONGEST_LINE) + 1 or LONGEST_LINE

    def _take(self, line: str, whole: bool) -> list[Text]:
        if isinstance(self._block, Code):
            ends = whole and not self._mid_code and self._block.ends_at(line)
            self._mid_code = not whole
            return [*self._end_block(), Text("╰──", "dim")] if ends else self._block.add(line)
        if self._open is not None:
            start, first, rest = self._open
            return self._flow(start + inline(line), first, rest, whole)
        line = line.expandtabs(4)
        if whole and line.lstrip().startswith("|"):
            self._block = self._block or Grid(self.width)
            return self._spaced() + self._block.add(line)
        rows = self._end_block()
        if not line.strip():
            self._gap = self._drawn
            return rows
        return rows + self._spaced() + self._begin(line, whole)

    def _begin(self, line: str, whole: bool) -> list[Text]:
        if whole and (fence := _FENCE.match(line)):
            self._block = Code(fence[2], len(fence[1]), fence[3][:40])
            return [styled(f"╭── {line[fence.start(3) :]}".rstrip(), "dim")]
        if whole and _RULE.fullmatch(line):
            return [Text("─" * min(self.width, 40), "dim")]
        if heading := _HEADING.match(line):
            self._in_list = False
            return self._flow(inline(line[heading.end() :], "bold magenta"), Text(), Text(), whole)
        lead = Text()
        if quote := _QUOTE.match(line):
            lead, line = Text.assemble(("│ " * quote[0].count(">"), "dim")), line[quote.end() :]
        item, body = _ITEM.match(line), line.lstrip(" ")
        indent = len(line) - len(body)
        if indent >= 4 and not self._in_list and not item:
            return self._flow(styled(line), lead, lead, whole)
        self._in_list = item is not None or (self._in_list and indent > 0)
        margin = " " * min(indent, self.width // 3)
        marker, body = (f"{item[2] or '•'} ", line[item.end() :]) if item else ("", body)
        return self._flow(inline(body), lead + margin + marker, lead + margin + " " * len(marker), whole)

    def _flow(self, text: Text, first: Text, rest: Text, whole: bool) -> list[Text]:
        rows, self._open = wrap(text, self.width, first, rest), None
        if not whole:
            lead = rest if len(rows) > 1 else first
            last = rows.pop()[len(lead) :]
            if text.plain.endswith(" ") and not last.plain.endswith(" "):
                last.append(" ")
            if len(last) > LONGEST_LINE:  # characters of no width never fill a row
                rows, last = [*rows, lead + last], Text()
            self._open = last, lead, rest
        return rows

    def _spaced(self) -> list[Text]:
        """Blank lines count as one, and only between things."""
        gap, self._gap, self._drawn = self._gap, False, True
        return [Text()] if gap else []

    def _end_block(self) -> list[Text]:
        block, self._block = self._block, None
        return block.flush() if block else []


def render(text: str, width: int) -> list[Text]:
    stream = MarkdownStream(width)
    return stream.feed(text) + stream.close()
