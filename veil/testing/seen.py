"""What the model was shown in one request, the same for every wire format."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from veil.core.messages import Image, JsonObject
from veil.testing.actions import Call, Fail, Reply


class Item(NamedTuple):
    """One piece of the conversation."""

    kind: Literal["user", "assistant", "reasoning", "call", "result", "reminder"]
    """A `reminder` is context that a CLI slipped into a user message or a result."""
    text: str = ""
    call_id: str = ""
    call: Call | None = None


class Offer(NamedTuple):
    """A tool as the engine offered it."""

    name: str
    namespace: str | None = None
    freeform: bool = False


@dataclass(eq=False)
class Seen:
    """One request. `"text" in seen` searches the system prompt and the whole conversation."""

    engine: str
    """The engine that speaks this wire format."""
    body: JsonObject = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    """With lower-case names."""
    system: str = field(default="", repr=False)
    items: list[Item] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)
    """Of user messages and of results."""
    offers: dict[str, Offer] = field(default_factory=dict, repr=False)
    """By Veil's name for the tool."""
    effort: str | None = None
    output_schema: JsonObject | None = None
    flaws: list[str] = field(default_factory=list)
    """Why a strict provider would refuse the request."""
    at: float = field(default_factory=time.monotonic, repr=False)

    @property
    def model(self) -> str:
        return str(self.body.get("model", ""))

    @property
    def tools(self) -> list[str]:
        """The tools on offer, under Veil's names."""
        return list(self.offers)

    def offered(self, name: str) -> str | None:
        """What the engine calls one of Veil's tools, if it offers it."""
        return self.offers[name].name if name in self.offers else None

    def texts(self, kind: str) -> list[str]:
        """The texts of one kind of `Item`, such as "user" or "assistant", in order."""
        return [item.text for item in self.items if item.kind == kind]

    @property
    def prompt(self) -> str:
        """The latest user text."""
        return next((item.text for item in reversed(self.items) if item.kind == "user"), "")

    @property
    def calls(self) -> list[Call]:
        """The earlier calls, under Veil's names."""
        return [item.call for item in self.items if item.call]

    @property
    def results(self) -> list[str]:
        return self.texts("result")

    def __contains__(self, text: str) -> bool:
        return text in self.system or any(text in item.text for item in self.items)


def add_call(seen: Seen, id: str, name: str, arguments: Any) -> None:
    """`arguments` is an object, or the JSON text of one."""
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        seen.flaws.append(f"the arguments of {id} are not a JSON object")
        arguments = {}
    call = Call(name, arguments)
    call.id = id
    seen.items.append(Item("call", "", id, call))


def add_image(seen: Seen, url: str) -> None:
    header, _, data = url.partition(",")
    seen.images.append(Image(header.removeprefix("data:").removesuffix(";base64"), data))


def check_pairs(seen: Seen) -> None:
    """Add a flaw unless each call has an id of its own, and one result before anyone speaks again."""
    waiting: set[str] = set()
    used: set[str] = set()
    answering = False
    for kind, _, id, _ in seen.items:
        if kind == "result":
            if id not in waiting:
                seen.flaws.append(f"tool result {id} has no call")
            waiting.discard(id)
            answering = bool(waiting)
        elif waiting and kind != "reminder" and (answering or kind == "user"):
            break
        elif kind == "call":
            if not id or id in used:
                seen.flaws.append(f"tool call id {id!r} is empty or used twice")
            waiting.add(id)
            used.add(id)
    if waiting:
        seen.flaws.append(f"tool calls {sorted(waiting)} have no result")


def script(*replies: Reply | Callable[[Seen], Reply]) -> Callable[[Seen], Reply]:
    """Give these replies in order, one per request, and then HTTP 400. A function among them is called."""
    remaining = iter(replies)

    def reply(seen: Seen) -> Reply:
        following = next(remaining, Fail(400, message=f"The script has only {len(replies)} replies."))
        return following(seen) if callable(following) else following

    return reply
