"""What a policy says about a call, and how several such answers become one."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Ruling:
    action: Literal["allow", "ask", "deny"]
    reason: str = ""
    grants: tuple[str, ...] = ()
    """What the user can grant for the session to settle an `ask`. With none, only an answer settles it."""
    savable: bool = True
    """False if a grant, read as a rule, would allow more than it does for the session."""


ALLOW = Ruling("allow")


def strictest(rulings: Iterable[Ruling]) -> Ruling:
    """Deny, else an ask that needs an answer, else an ask for all the grants together, else allow."""
    asks = []
    for ruling in rulings:
        if ruling.action == "deny":
            return ruling
        if ruling.action == "ask":
            asks.append(ruling)
    if not asks:
        return ALLOW
    grants = tuple(dict.fromkeys(grant for ask in asks for grant in ask.grants))
    savable = all(ask.savable for ask in asks)
    return next((ask for ask in asks if not ask.grants), Ruling("ask", asks[0].reason, grants, savable))
