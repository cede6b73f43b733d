"""What to leave out of a transcript that the API has refused. The wording only chooses what comes first."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from veil.core.messages import JsonObject

_NO_IMAGE = {"type": "text", "text": "[An image or a document is left out here: the server refused it.]"}


@dataclass(frozen=True, slots=True)
class Omission:
    what: str
    kinds: tuple[str, ...]
    """Of content blocks."""
    words: str = ""
    """In a refusal that points to it."""

    def apply(self, entries: Iterable[JsonObject]) -> list[JsonObject]:
        """Every entry stays, since others name it as their parent."""
        return [
            entry | {"message": message | {"content": list(self._kept(message["content"]))}}
            if isinstance(message := entry.get("message"), dict) and isinstance(message.get("content"), list)
            else entry
            for entry in entries
        ]

    def _kept(self, blocks: list[JsonObject]) -> Iterator[JsonObject]:
        for block in blocks:
            if isinstance(block.get("content"), list):
                yield block | {"content": list(self._kept(block["content"]))}
            elif block.get("type") not in self.kinds:
                yield block
            elif block["type"] in _IMAGES.kinds:
                yield _NO_IMAGE


_REASONING = Omission("reasoning", ("thinking", "redacted_thinking"), r"thinking|signature")
_IMAGES = Omission("images", ("image", "document"), r"image|pixel|vision|pdf|document")
_BOTH = Omission("reasoning and images", _REASONING.kinds + _IMAGES.kinds)


def worth_trying(entries: Sequence[JsonObject], complaint: str) -> list[Omission]:
    """Those that would change the transcript, in the order to try them."""
    fitting = [each for each in (_REASONING, _IMAGES) if each.apply(entries) != list(entries)]
    fitting.sort(key=lambda each: not re.search(each.words, complaint, re.IGNORECASE))
    return [*fitting, _BOTH] if len(fitting) > 1 else fitting
