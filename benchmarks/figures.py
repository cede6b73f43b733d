"""Taking a figure fairly, and the table that holds the figures against their targets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

from benchmarks.peers import Peers

T = TypeVar("T")

LINEAR = 1.25
"""How much dearer one unit may be in a job ten times as large. Quadratic growth would make it 10."""


@dataclass(frozen=True, slots=True)
class Setup:
    """What every benchmark gets."""

    peers: Peers
    rounds: int


@dataclass(frozen=True, slots=True)
class Row:
    measure: str
    unit: str
    veil: float
    against: str
    other: float
    target: float | None
    """The highest ratio that meets it. None where the row only informs."""

    @property
    def missed(self) -> bool:
        return self.target is not None and self.veil / self.other > self.target


def interleaved(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Each round runs all of them, in alternating order, so that a busy spell falls on all alike."""
    results: dict[str, list[T]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def medians(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    return {name: median(figures) for name, figures in interleaved(contenders, rounds).items()}


def cells(row: Row) -> tuple[str, ...]:
    target = "" if row.target is None else f"{row.target:g}, {'MISSED' if row.missed else 'met'}"
    against = f"{row.against}: {_figure(row.other, row.unit)}"
    return row.measure, _figure(row.veil, row.unit), against, f"{row.veil / row.other:.2f}", target


def table(rows: Sequence[Row]) -> str:
    """As Markdown that also lines up in a terminal."""
    lines = [("Measure", "Veil", "Against", "Ratio", "Target"), *map(cells, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = [[cell.ljust(width) for cell, width in zip(line, widths, strict=True)] for line in lines]
    padded.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def _figure(value: float, unit: str) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"
