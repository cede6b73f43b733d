"""What to leave out of a thread when a request is refused: old reasoning, and then images."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from veil.core.messages import Image, Message, Notice, Part, Text, ToolResult

_NO_IMAGE = "[An image is left out here, because the server refused it.]"


@dataclass(frozen=True, slots=True)
class ThreadRepair:
    """A new thread on trial. Like any new thread, it has none of the model's reasoning."""

    notice: Notice
    """For the user, if it works."""
    images_from: int = 0
    """Messages before this `seq` go without their images. A later image gets its own chance."""


def candidates(
    complaint: str, history: Sequence[Message], images_from: int, sealed: bool
) -> list[ThreadRepair]:
    """In the order to try them. `sealed` says whether the refused thread holds anything encrypted."""

    def leaving_out(what: str) -> Notice:
        return Notice(
            "warning", f"Codex's request was refused, so Veil left out {what}. It said: {complaint}"
        )

    found = [ThreadRepair(leaving_out("the reasoning so far"))] if sealed else []
    recent = [message for message in history if message.seq >= images_from]
    end = max(message.seq for message in history) + 1
    if without_images(recent, end) != recent:
        first = re.search(r"image|vision|pixel", complaint, re.IGNORECASE)
        found.insert(0 if first else len(found), ThreadRepair(leaving_out("the images so far"), end))
    return found


def without_images(messages: Sequence[Message], before: int) -> list[Message]:
    return [replace(m, parts=tuple(map(_imageless, m.parts))) if m.seq < before else m for m in messages]


def _imageless(part: Part) -> Part:
    if isinstance(part, ToolResult) and part.images:
        return replace(part, text=f"{part.text}\n{_NO_IMAGE}".strip(), images=())
    return Text(_NO_IMAGE) if isinstance(part, Image) else part
