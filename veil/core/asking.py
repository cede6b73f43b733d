"""Requests that need a person's answer, as opposed to events, which only inform."""

from dataclasses import dataclass
from typing import Annotated, Literal, Protocol

from pydantic import Discriminator

from veil.core.errors import VeilError
from veil.core.messages import ToolCall

PLAN_TOOL = "present_plan"


@dataclass(frozen=True, slots=True)
class Approval:
    """May this call run?"""

    call: ToolCall
    reason: str
    """Why the gate asks."""
    diff: str | None = None
    grant: str | None = None
    """What answering "for the session" would allow from now on. None if that is not on offer."""
    type: Literal["approval"] = "approval"
    savable: bool = False
    """Whether "always" is on offer too, which adds `grant` to the project's local settings."""
    plan: str | None = None
    """In Markdown, if the call presents a plan. Answering "once" has it carried out in the mode `default`,
    and "session" in `acceptEdits`. A denial sends it back."""


@dataclass(frozen=True, slots=True)
class Decision:
    answer: Literal["once", "session", "always", "deny"]
    reason: str = ""
    """Passed on to the model with a denial."""
    plan: str | None = None
    """The plan as the user has edited it."""
    provider: str | None = None
    """The route that is to carry an approved plan out. It becomes the session's first choice."""


@dataclass(frozen=True, slots=True)
class Question:
    """The agent wants to know something. Any text is an answer; `options` are suggestions."""

    call_id: str
    text: str
    options: tuple[str, ...] = ()
    type: Literal["question"] = "question"


Request = Annotated[Approval | Question, Discriminator("type")]


def asked_about(request: Approval | Question) -> str:
    """The id of the call."""
    return request.call.id if isinstance(request, Approval) else request.call_id


class Asker(Protocol):
    """Whoever answers for a turn. Either method may raise `Postponed`."""

    async def approve(self, approval: Approval) -> Decision: ...

    async def ask(self, question: Question) -> str: ...


class Postponed(VeilError):
    """Nobody can answer now. The turn ends as `waiting`, and goes on when it is resumed with an answer."""

    def __init__(self, request: Approval | Question) -> None:
        super().__init__("The task is waiting for an answer.")
        self.request = request
