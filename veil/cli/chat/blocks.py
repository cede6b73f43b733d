"""The Markdown blocks whose lines cannot be drawn one by one: code and tables. Both go out in batches."""

import re
from functools import lru_cache

from markdown_it import MarkdownIt
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, String, is_token_subtype
from pygments.util import ClassNotFound
from rich import box
from rich.syntax import ANSI_DARK, ANSISyntaxTheme
from rich.table import Table
from rich.text import Text

from veil.cli.chat.ansi import lay_out, styled, wrap
from veil.core.wording import printable

_CODE_BATCH = 12
_CODE_CONTEXT = 60
"""Lines of an open string or comment that are read again, so that the next batch continues its colour."""
_LONGEST_LEXED = 400
"""Some lexers take quadratic time over one line."""
_TABLE_LINES, _TABLE_CHARACTERS = 50, 4000
_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "link": "underline"}
_BAR = re.compile(r"(?<!\\)\|")
_ALIGNMENT = re.compile(r":?-+:?")


@lru_cache(1)
def _parser() -> MarkdownIt:
    # With HTML on, the <T> of List<T> would be a tag.
    return MarkdownIt("commonmark", {"html": False}).enable("strikethrough")


def inline(source: str, style: str = "") -> Text:
    """Emphasis, code and links. A link's address is always written out, and never a terminal hyperlink."""
    text, styles = Text(), [style]
    address, start = "", 0
    for token in _parser().parseInline(printable(source))[0].children or ():
        kind, _, edge = token.type.rpartition("_")
        if edge == "open":
            styles.append(_STYLES.get(kind, ""))
            if kind == "link":
                address, start = _parser().normalizeLinkText(str(token.attrs["href"])), len(text)
        elif edge == "close":
            styles.pop()
            if kind == "link" and text.plain[start:] != address.removeprefix("mailto:"):
                text.append(printable(f" ({address})"), "dim")
        elif token.type == "image":
            text.append(printable(f"{token.content or 'image'} ({token.attrs['src']})"), "dim")
        else:
            own = "cyan" if token.type == "code_inline" else ""
            text.append(printable(token.content), " ".join([*styles, own]).strip())
    return text


@lru_cache(32)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False) if language else None
    except ClassNotFound:
        return None


class Code:
    """A fenced block. Its lines are neither indented nor wrapped, so that they copy as they are."""

    def __init__(self, fence: str, indent: int, language: str) -> None:
        self._fence, self._indent = fence, indent
        self._lexer = _lexer(language.lower())
        self._theme = ANSISyntaxTheme(ANSI_DARK)
        self._context: list[str] = []
        self._held: tuple[str, ...] = ()

    def ends_at(self, line: str) -> bool:
        mark = line.strip()
        near = len(line) - len(line.lstrip()) < self._indent + 4
        return near and mark.startswith(self._fence) and not mark.strip(self._fence[0])

    def add(self, line: str) -> list[Text]:
        line = printable(line[: self._indent].lstrip(" ") + line[self._indent :])
        if self._lexer is None or len(line) > _LONGEST_LEXED:
            return [*self.flush(), Text(line)]
        self._held += (line,)
        return self.flush() if len(self._held) >= _CODE_BATCH else []

    def flush(self) -> list[Text]:
        if self._lexer is None or not self._held:
            return []
        lines = [*self._context, *self._held]
        rows, settled = [Text()], 0
        for kind, value in self._lexer.get_tokens("\n".join(lines) + "\n"):
            for index, piece in enumerate(value.split("\n")):
                if index:
                    if not (is_token_subtype(kind, String) or is_token_subtype(kind, Comment.Multiline)):
                        settled = len(rows)
                    rows.append(Text())
                rows[-1].append(piece, self._theme.get_style_for_token(kind) if piece.strip() else None)
        if [row.plain for row in rows[: len(lines)]] != lines:  # a few lexers drop or add text
            rows = [Text(line) for line in lines]
        fresh = rows[len(self._context) : len(lines)]
        self._context, self._held = lines[settled:] if len(lines) - settled <= _CODE_CONTEXT else [], ()
        return fresh


class Grid:
    """Lines that start with a bar. They are a table if the second one says so."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._head: list[str] = []
        self._held: tuple[str, ...] = ()
        self._size = 0

    def add(self, line: str) -> list[Text]:
        self._held += (line,)
        self._size += len(line)
        return self.flush() if len(self._held) >= _TABLE_LINES or self._size > _TABLE_CHARACTERS else []

    def flush(self) -> list[Text]:
        lines, self._held, self._size = list(self._held), (), 0
        if not lines:
            return []
        if not self._head:
            if len(lines) < 2 or not all(map(_ALIGNMENT.fullmatch, _cells(lines[1]))):
                return [row for line in lines for row in wrap(styled(line), self._width)]
            self._head, lines = lines[:2], lines[2:]
        names, rules = map(_cells, self._head)
        rows = [_cells(line) for line in lines]
        if self._width < 10 * len(names) or any(len(row) > len(names) for row in rows):
            flat = [inline(" | ".join(names), "bold"), *(inline(" | ".join(row)) for row in rows)]
            return [row for line in flat for row in wrap(line, self._width)]
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
        for index, name in enumerate(names):
            right = index < len(rules) and rules[index].endswith(":") and not rules[index].startswith(":")
            table.add_column(inline(name), justify="right" if right else "left", overflow="fold")
        for row in rows:
            table.add_row(*map(inline, row))
        return lay_out(table, self._width)


def _cells(line: str) -> list[str]:
    return [cell.strip().replace("\\|", "|") for cell in _BAR.split(line.strip().removesuffix("|"))[1:]] or [
        ""
    ]
