"""The rows of a batch file, in each of its forms. A fault raises `BadLine`."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

from veil.core.encoding import too_deep
from veil.runtime.batch.template import column

MAX_LINE = 1_000_000
"""Characters in a line, or in a cell."""
MAX_ARRAY = 10_000_000
"""Characters in a file that is one JSON array."""
MAX_DEPTH = 64
_HEADER_WITHIN = 20
"""Lines. A title or a note may stand above the header."""
_ONE_COLUMN = "\x1f"
_SEPARATORS = _ONE_COLUMN, ",", ";", "\t", "|"
_SEPARATOR_HINT = re.compile(r'"?sep=.', re.IGNORECASE)
_NEXT_ITEM = re.compile(r"[^\s,]")


class BadLine(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    input: Any
    """As it goes back into the output: an object, or the text of a row with no columns."""
    cells: Sequence[tuple[str, Any]] = ()
    """By the names that templates use. One may occur twice."""


class _Number(float):
    """Keeps its spelling, so that version 3.10 does not reach a prompt as 3.1."""

    spelling: str

    @classmethod
    def read(cls, spelling: str) -> Self:
        number = cls(spelling)
        number.spelling = spelling
        if abs(number) == float("inf") or number != number:
            raise ValueError(f"{spelling} is no number that JSON can hold")
        return number


_DECODER = json.JSONDecoder(parse_float=_Number.read, parse_constant=_Number.read)


def spell(value: Any) -> str:
    """A cell as it goes into a prompt."""
    if isinstance(value, _Number):
        return value.spelling
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def plain(lines: Iterable[str]) -> Iterator[Row]:
    return (Row(number, text) for number, line in enumerate(lines, 1) if (text := line.strip()))


def json_lines(lines: Iterable[str]) -> Iterator[Row]:
    for row in plain(lines):
        with _reading_json(row.line, "Write one whole object on each line."):
            item = _json_row(row.line, _DECODER.decode(row.input))
        yield item


def json_array(lines: Iterable[str]) -> Iterator[Row]:
    """Unlike the other forms, an array is held whole."""
    buffer = io.StringIO()
    for number, line in enumerate(lines, 1):
        buffer.write(line)
        if buffer.tell() > MAX_ARRAY:
            problem = f"an array has at most {MAX_ARRAY:,} characters."
            raise BadLine(number, f"{problem} `jq -c '.[]'` makes lines of it, which may have more.")
    text, advice = buffer.getvalue(), "Give one array, or one whole object on each line."
    with _reading_json(1, advice):
        _DECODER.decode(text)
    # The array is valid, so this second pass only finds the line of each item.
    number, counted, position = 1, 0, text.index("[") + 1
    while (found := _NEXT_ITEM.search(text, position)) and found[0] != "]":
        number, counted = number + text.count("\n", counted, found.start()), found.start()
        with _reading_json(number, advice):
            value, position = _DECODER.raw_decode(text, counted)
            item = _json_row(number, value)
        yield item


@contextmanager
def _reading_json(line: int, advice: str) -> Iterator[None]:
    """For JSON text that starts on `line`."""
    try:
        yield
    except RecursionError:
        raise BadLine(line, f"is nested more than {MAX_DEPTH} levels deep.") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at column {error.colno}"
        raise BadLine(line + error.lineno - 1, f"is not JSON ({cause}). {advice}") from None
    except ValueError as error:
        raise BadLine(line, f"is not JSON ({error}). {advice}") from None


def _json_row(line: int, value: Any) -> Row:
    if too_deep(value, MAX_DEPTH):
        raise RecursionError
    if not isinstance(value, dict | str):
        raise BadLine(line, "is neither an object nor a string.")
    cells = [(column(name), cell) for name, cell in value.items()] if isinstance(value, dict) else []
    return Row(line, value, cells)


@dataclass(frozen=True, slots=True)
class Header:
    line: int
    separator: str
    names: tuple[str, ...]


def find_header(lines: Iterable[str], wanted: Collection[str]) -> Header | None:
    """The line and the separator that give most of the wanted columns, or else the most columns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    found = [
        Header(row.line, separator, tuple(name.strip() for name in _cells(line, separator)))
        for row, line in _numbered(islice(lines, _HEADER_WITHIN))
        if not _SEPARATOR_HINT.match(row.input)
        for separator in _SEPARATORS
    ]

    def merit(header: Header) -> tuple[int, int, int]:
        names = [column(name) for name in header.names if name]
        return len(set(names).intersection(wanted)), len(names), len(header.names)

    return max(found, key=merit, default=None)


def _numbered(lines: Iterable[str]) -> Iterator[tuple[Row, str]]:
    kept = list(lines)
    return ((row, kept[row.line - 1]) for row in plain(kept))


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def table(lines: Iterable[str], header: Header) -> Iterator[Row]:
    reader = csv.reader(
        islice(lines, header.line, None), delimiter=header.separator, skipinitialspace=True, strict=True
    )
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise BadLine(
                line, f'is not CSV ({error}). Close each quote, and write "" for one inside.'
            ) from None
        if any(cells[len(header.names) :]):
            counts = f"has {len(cells)} cells, and the header has {len(header.names)}"
            raise BadLine(line, f"{counts}. Put quotes around a cell with {header.separator!r} in it.")
        if any(cells) and tuple(cells) != header.names:  # files that were joined repeat their header
            named = [(name, cell) for name, cell in zip(header.names, cells, strict=False) if name]
            yield Row(line, dict(named), [(column(name), cell) for name, cell in named])
