"""A list to choose from with the arrow keys, which typing narrows."""

from collections.abc import Mapping

from veil.core.wording import one_line

ROWS = 8


class Picker:
    """`options` are values with their labels. If it is `open_ended`, any other text is a value too."""

    def __init__(self, title: str, options: Mapping[str, str], *, open_ended: bool = False) -> None:
        self._title, self._options, self._open_ended = title, options, open_ended
        self._typed, self._matches, self._index = "", list(options), 0

    def narrow(self, typed: str) -> None:
        """To the labels that hold each of its words. A value that is typed in full comes first."""
        if (typed := typed.strip()) != self._typed:
            words = typed.lower().split()
            found = (v for v, label in self._options.items() if all(w in label.lower() for w in words))
            self._typed, self._index = typed, 0
            self._matches = sorted(found, key=lambda value: value != typed)

    def move(self, by: int) -> None:
        self._index = (self._index + by) % max(1, len(self._matches))

    @property
    def choice(self) -> str | None:
        if self._matches:
            return self._matches[self._index]
        return self._typed if self._open_ended and self._typed else None

    def rows(self) -> list[str]:
        first = max(0, min(self._index - ROWS // 2, len(self._matches) - ROWS))
        place = f" {self._index + 1} of {len(self._matches)}." if len(self._matches) > ROWS else ""
        rows = [f"\x1b[1m{self._title}\x1b[0m{place} Up, Down or type, then Enter. Esc leaves."]
        for index, value in enumerate(self._matches[first : first + ROWS], first):
            label = one_line(self._options[value], 300)
            rows.append(f"\x1b[7m> {label}\x1b[0m" if index == self._index else f"  {label}")
        if not self._matches:
            rows.append("  Enter takes what you typed." if self._open_ended else "  Nothing matches.")
        return rows
