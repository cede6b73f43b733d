"""Jupyter notebooks as cells of text, and changes that leave the rest of their JSON as it is. Pure."""

import json
import re
import uuid
from typing import Literal

from veil.core.diffs import split_lines
from veil.core.errors import ToolError
from veil.core.messages import JsonObject
from veil.core.wording import printable

OUTPUT_CHARACTERS = 2000
"""Of each output of a cell."""

CellType = Literal["code", "markdown", "raw"]


def _joined(value: object) -> str:
    return "".join(map(str, value)) if isinstance(value, list) else value if isinstance(value, str) else ""


class Notebook:
    """Raises `ValueError` if the text is not one."""

    def __init__(self, text: str) -> None:
        self._text = text
        try:
            self._data = json.loads(text.removeprefix("\ufeff"))
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        match self._data:
            case {"cells": list(cells)} if all(isinstance(cell, dict) for cell in cells):
                self.cells: list[JsonObject] = cells
            case _:
                raise ValueError("it has no list of cells")

    def id(self, index: int) -> str:
        return str(self.cells[index].get("id") or f"cell-{index}")

    def source(self, index: int) -> str:
        return _joined(self.cells[index].get("source"))

    def find(self, cell_id: str) -> int:
        """By its id, or by its place, as in `cell-0`."""
        places = range(len(self.cells))
        found = {f"cell-{index}": index for index in places} | {self.id(index): index for index in places}
        if cell_id not in found:
            ids = ", ".join(map(self.id, places[:50])) or "none"
            raise ToolError(f"The notebook has no cell {cell_id[:80]!r}. Its cells are: {ids}.")
        return found[cell_id]

    def shown(self) -> str:
        parts = []
        for index, cell in enumerate(self.cells):
            parts += [f'<cell id="{self.id(index)}" type="{cell.get("cell_type")}">', self.source(index)]
            for output in outputs if isinstance(outputs := cell.get("outputs"), list) else ():
                parts += ["<output>", _output(output), "</output>"]
            parts.append("</cell>")
        return "\n".join(part.removesuffix("\n") for part in parts) or "[The notebook has no cells.]"

    def replace(self, index: int, source: str, kind: CellType | None = None) -> None:
        """Its outputs go, as they were those of the old source."""
        cell = self.cells[index]
        cell["cell_type"], cell["source"] = kind or cell.get("cell_type", "code"), split_lines(source)
        if cell["cell_type"] == "code":
            cell |= {"execution_count": None, "outputs": []}
        for key in ("attachments",) if cell["cell_type"] == "code" else ("execution_count", "outputs"):
            cell.pop(key, None)

    def insert(self, index: int, source: str, kind: CellType) -> None:
        minor = self._data.get("nbformat_minor")
        named = {"id": uuid.uuid4().hex[:8]} if isinstance(minor, int) and minor >= 5 else {}
        self.cells.insert(index, {"metadata": {}, **named})
        self.replace(index, source, kind)
        self.cells[index] = dict(sorted(self.cells[index].items()))  # as Jupyter writes them

    def saved(self) -> str:
        """With the indent, escapes and ending that it had."""
        indent = re.match(r"\ufeff?\s*\{\r?\n([ \t]*)", self._text)
        escaped = self._text.isascii() and re.search(r"(?<!\\)\\u(?!00[01])", self._text) is not None
        text = json.dumps(self._data, indent=indent[1] if indent else None, ensure_ascii=escaped)
        return text + "\n" * self._text.endswith("\n")


def _output(output: object) -> str:
    match output:
        case {"text": text} | {"data": {"text/plain": text}}:
            shown = _joined(text)
        case {"traceback": list(lines)}:
            shown = "\n".join(map(str, lines))
        case {"data": dict(data)}:
            shown = f"[{', '.join(data)}]"
        case _:
            shown = ""
    if len(shown) > OUTPUT_CHARACTERS:
        half = OUTPUT_CHARACTERS // 2
        shown = f"{shown[:half]}\n[{len(shown) - 2 * half:,} characters left out]\n{shown[-half:]}"
    return printable(shown)
