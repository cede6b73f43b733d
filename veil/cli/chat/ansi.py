"""The one way from styled text to what the terminal gets: colours and weights, and no other sequence."""

import io
import os
from functools import cache

from rich.color import ColorSystem
from rich.console import Console, RenderableType
from rich.text import Text

from veil.core.wording import printable


def styled(text: str, style: str = "") -> Text:
    """Text from anywhere. It is never read as markup."""
    return Text(printable(text), style)


def verbatim(text: str, style: str = "") -> Text:
    """For what the user must judge: all that would not show is spelled out, even colour codes."""
    return Text("".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text), style)


def wrap(text: Text, width: int, first: Text | None = None, rest: Text | None = None) -> list[Text]:
    """Rows of at most `width` cells. `first` leads the first row, and `rest`, or else blanks, the others."""
    first = first or Text()
    rest = Text(" " * first.cell_len) if rest is None else rest
    rows = text.wrap(_console(), max(2, width - first.cell_len), tab_size=4)
    return [Text.assemble(rest if index else first, row) for index, row in enumerate(rows)]


def lay_out(renderable: RenderableType, width: int) -> list[Text]:
    console = _console()
    lines = console.render_lines(renderable, console.options.update_width(width), pad=False)
    return [Text.assemble(*((segment.text, segment.style or "") for segment in line)) for line in lines]


def ansi(row: Text) -> str:
    """Only the terminal's own sixteen colours are used, so its theme decides how they look."""
    if not row.spans and not row.style:
        return printable(row.plain)
    colours = not os.environ.get("NO_COLOR")
    pieces = []
    # `render` leaves out the style of the whole where there are no spans (rich 15).
    for text, style, _ in Text.assemble(row).render(_console()):
        text = printable(text)
        if style:
            style = style if colours else style.without_color
            text = style.render(text, color_system=ColorSystem.STANDARD)
        pieces.append(text)
    return "".join(pieces)


@cache
def _console() -> Console:
    return Console(file=io.StringIO(), width=80, markup=False, emoji=False, highlight=False)
