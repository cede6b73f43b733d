"""What a CLI is told: whether its session can go on, and the one text that brings it up to date."""

import hashlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from veil.core.engine import Turn
from veil.core.messages import MAX_IMAGES, Image, JsonObject, Message
from veil.core.transcript import quote
from veil.settings.cli_provider import CliProvider

_HISTORY = (
    "This is the part of the conversation that you have not seen, quoted. You are its assistant. "
    "Its tool calls have been made already: use their results, and do not repeat them."
)
_GO_ON = "Carry on from where the conversation stops, and finish the user's request."


@dataclass(frozen=True, slots=True)
class Delivery:
    session_id: str | None
    resumed: bool
    messages: Sequence[Message]
    """What the CLI lacks."""
    state: JsonObject
    """What its session rests on, for the next `Bound`."""
    instructions_changed: bool = False


def plan(settings: CliProvider, turn: Turn) -> Delivery:
    """A session is resumed only if it holds exactly the start of the history. Veil cannot roll one back."""
    history, binding = turn.history(), turn.binding
    instructions = hashlib.sha256(turn.brief.system_prompt.encode(errors="replace")).hexdigest()
    # A new summary gives the history another first message.
    start = [history[0].seq, history[0].automatic]
    state = {"command": settings.command, "start": start, "instructions": instructions}
    if settings.sessions == "none":
        return Delivery(None, False, history, state)
    if (
        binding
        and binding.clean
        and all(binding.state.get(key) == state[key] for key in ("command", "start"))
    ):
        changed = binding.state.get("instructions") != instructions
        return Delivery(binding.external_id, True, turn.unseen(), state, changed)
    return Delivery(str(uuid.uuid4()) if settings.sessions == "always" else None, False, history, state)


def compose(messages: Sequence[Message], preamble: str) -> str:
    """The user's latest words come last and unquoted. With nothing else to tell, they are all there is."""
    asked = len(list(takewhile(lambda message: message.role == "user", reversed(messages))))
    earlier, latest = messages[: len(messages) - asked], messages[len(messages) - asked :]
    sections = [f"<system_instructions>\n{preamble}\n</system_instructions>"] if preamble else []
    if earlier:
        sections.append(f"{_HISTORY}\n\n<conversation>\n{quote(earlier)}\n</conversation>")
    words = "\n\n".join(message.text for message in latest if message.text)
    return "\n\n".join([*sections, words or _GO_ON])


def images(messages: Sequence[Message]) -> list[Image]:
    """The latest ones, of users and of tools."""
    found: list[Image] = []
    for message in messages:
        found += (part for part in message.parts if isinstance(part, Image))
        found += (image for result in message.results for image in result.images)
    return found[-MAX_IMAGES:]
