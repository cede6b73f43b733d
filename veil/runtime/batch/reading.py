"""A batch file as items: JSON Lines, a JSON array, CSV, or one prompt a line."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from veil.core.batches import Item
from veil.core.errors import UsageError
from veil.core.tasks import MAX_PROMPT
from veil.runtime.batch import rows
from veil.runtime.batch.rows import MAX_LINE, BadLine, Row
from veil.runtime.batch.template import Template, column
from veil.settings.mistakes import nearest

MAX_ITEMS = 100_000
MAX_BYTES = 1 << 30
_MAX_COLUMNS = 10_000
_WORKBOOKS = ".xlsx", ".xlsm", ".xls", ".ods", ".numbers"
_WHOLE_ROW = "prompt", "line", "input"
"""What a template may call a row that has no columns."""
_JSON_START = re.compile(r'\{\s*("|$)|\[\s*([{"]|$)')
_FENCE = re.compile(r"```\w*")
_TOTAL = re.compile(r"(grand |sub)?(total|sum)s?:?", re.IGNORECASE)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class BatchFile:
    """Making one checks the whole file, and raises `UsageError` for its first fault. It keeps no row.

    `name` is what the user calls the file. Its ending gives the form, or else the first line does.
    """

    def __init__(self, path: Path, template: str | None = None, name: str | None = None) -> None:
        self._path, self._name = path, name or str(path)
        self._template = Template("{prompt}" if template is None else template)
        self._given = template is not None
        self.warnings: list[str] = []
        if self._name.lower().endswith(_WORKBOOKS):
            raise UsageError(f"{self._name}: is a workbook. Save its sheet as CSV, in UTF-8.")
        try:
            self._header = self._find_header()
            self._json = self._header is None and self._is_json()
            self._used = self._match_columns()
            for _ in self:
                pass
        except BadLine as error:
            raise UsageError(f"{self._name}, {error}") from None

    def __iter__(self) -> Iterator[Item]:
        return map(self._item, self._rows())

    def _lines(self) -> Iterator[str]:
        try:
            with self._path.open("rb") as start:
                encoding = json.detect_encoding(start.read(4))
            with self._path.open(encoding=encoding, errors="surrogateescape") as file:
                for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 2), ""), 1):
                    if _NOT_TEXT.search(line):
                        raise BadLine(number, "is not UTF-8 text, or has a NUL in it. Save it as UTF-8.")
                    if len(line.rstrip("\n")) > MAX_LINE:
                        raise BadLine(number, f"is longer than {MAX_LINE:,} characters.")
                    yield line.removeprefix("\ufeff")  # each of several joined files may have a BOM
        except OSError as error:
            raise UsageError(f"{self._name}: cannot be read: {error.strerror}.") from None
        except UnicodeError:
            raise UsageError(f"{self._name}: is not UTF-8 text. Save the file as UTF-8.") from None

    def _find_header(self) -> rows.Header | None:
        if self._name.lower().endswith((".csv", ".tsv")):
            return rows.find_header(self._lines(), self._template.names)
        if self._is_json() or not (first := next(rows.plain(self._lines()), None)):
            return None
        header = rows.find_header([first.input], self._template.names)
        if header is None or self._template.names.isdisjoint(map(column, header.names)):
            return None
        return rows.find_header(self._lines(), self._template.names)

    def _is_json(self) -> bool:
        if self._name.lower().endswith((".jsonl", ".ndjson", ".json")):
            return True
        first = next(rows.plain(self._lines()), None)
        return first is not None and _JSON_START.match(first.input) is not None

    def _rows(self) -> Iterator[Row]:
        if self._header is not None:
            return rows.table(self._lines(), self._header)
        if not self._json:
            return rows.plain(self._lines())
        first = next(rows.plain(self._lines()), None)
        return (rows.json_array if first and first.input[0] == "[" else rows.json_lines)(self._lines())

    def _match_columns(self) -> frozenset[str]:
        """The names in the template that are filled in."""
        template = self._template
        columns = dict.fromkeys(map(column, filter(None, self._header.names if self._header else ())))
        count = 0
        for count, row in enumerate(self._rows(), 1):
            columns.update(dict.fromkeys(name for name, _ in row.cells))
            if count > MAX_ITEMS or len(columns) > _MAX_COLUMNS:
                raise BadLine(
                    row.line, f"a batch has at most {MAX_ITEMS:,} items and {_MAX_COLUMNS:,} columns."
                )
        if not count:
            raise UsageError(f"{self._name}: has no items. Give one prompt, object or row on each line.")
        if self._header and row.cells and _TOTAL.fullmatch(row.cells[0][1]):
            self.warnings.append(f"{self._name}, line {row.line}: looks like a total, but runs as an item.")
        if not columns:
            lone = template.words if len(template.words) == 1 else []
            columns = dict.fromkeys(
                [name for name in _WHOLE_ROW if name in template.names] or lone or ["line"]
            )
        if not (used := template.names.intersection(columns)):
            known = ", ".join(f"{{{name[:40]}}}" for name in list(columns)[:20])
            fault = "--template names none of its columns" if self._given else "has no column `prompt`"
            raise UsageError(f"{self._name}: {fault}. Give a --template with any of these: {known}.")
        for word in template.unknown(columns):
            close = nearest(word, columns)
            hint = f" Did you mean {{{close}}}?" if close else ""
            self.warnings.append(f"{{{word}}} is no column of {self._name}, so it stays as it is.{hint}")
        return used

    def _item(self, row: Row) -> Item:
        cells = [(name, row.input) for name in self._used] if isinstance(row.input, str) else row.cells
        values: dict[str, str] = {}
        for name, cell in cells:
            if name in self._used and values.setdefault(name, rows.spell(cell)) != rows.spell(cell):
                raise BadLine(row.line, f"has two columns named {name!r}. Rename one.")
        if missing := sorted(self._used - values.keys()):
            raise BadLine(row.line, f"has no {missing[0]!r}. Add it, or remove the row.")
        if not any(value.strip() for value in values.values()):
            raise BadLine(
                row.line, f"has nothing in {' or '.join(map(repr, values))}. Fill it in, or remove it."
            )
        if all(map(_FENCE.fullmatch, values.values())):
            raise BadLine(row.line, "is a Markdown fence. Remove it.")
        prompt = self._template.fill(values)
        if len(prompt) > MAX_PROMPT:
            raise BadLine(row.line, f"makes a prompt of more than {MAX_PROMPT:,} characters.")
        return Item(prompt, row.input)
