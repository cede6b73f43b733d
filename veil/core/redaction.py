"""Keeps providers' keys out of text that models read and the store keeps."""

from collections.abc import Callable, Iterable
from typing import Any

MARK = "[redacted]"
SHORTEST = 8
"""Anything shorter is a placeholder, such as `ollama`, and replacing it would garble ordinary text."""


class Redactor:
    def __init__(self, secrets: Iterable[str], more: Callable[[], Iterable[str]] = tuple) -> None:
        """`more` is asked before each use, for secrets that have come up since."""
        self._more = more
        self._keep(secrets)

    def _keep(self, secrets: Iterable[str]) -> None:
        # Longest first, so that a key which contains another is replaced whole.
        self._secrets = sorted({text for text in secrets if len(text) >= SHORTEST}, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        if more := self._more():
            self._keep((*self._secrets, *more))
        for secret in self._secrets:
            text = text.replace(secret, MARK)
        return text

    def within(self, value: Any) -> Any:
        """A JSON value with each of its texts redacted."""
        match value:
            case str():
                return self(value)
            case dict():
                return {key: self.within(item) for key, item in value.items()}
            case list():
                return [self.within(item) for item in value]
        return value
