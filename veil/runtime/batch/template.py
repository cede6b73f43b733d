"""A prompt with `{column}` in it. Pure."""

import re
import unicodedata
from collections.abc import Collection, Mapping

_BRACES = re.compile(r"\{([^{}\n]{1,200})\}")
_WORDS = re.compile(r"(?<![${])\{\s*(\w[\w -]*?)\s*\}")


def column(name: str) -> str:
    """The form in which names are compared."""
    return " ".join(unicodedata.normalize("NFC", name).split()).casefold()


class Template:
    def __init__(self, text: str) -> None:
        self.text = text
        self.names = frozenset(column(name) for name in _BRACES.findall(text)) - {""}
        """All that stands in braces, which may or may not be columns."""
        self.words = list(dict.fromkeys(map(column, _WORDS.findall(text))))
        """Those of them that look as if they were meant to be."""

    def unknown(self, columns: Collection[str]) -> list[str]:
        return [word for word in self.words if word not in columns]

    def fill(self, values: Mapping[str, str]) -> str:
        """In one pass, so that braces in a value stay as they are, like those that name no column."""
        return _BRACES.sub(lambda found: values.get(column(found[1]), found[0]), self.text)
