"""Answers that are typed, put off, or given beforehand."""

from veil.core.asking import Approval, Asker, Decision, Postponed, Question, asked_about

_YES = frozenset({"y", "yes", "ok", "okay", "allow", "approve", "approved", "once"})


def decision(text: str) -> Decision:
    """A typed answer to an approval. Anything but a plain yes is a no, with the text as its reason."""
    word = text.strip().rstrip(".!").lower()
    if word in ("session", "always"):  # scripts for 0.1.0 send "always", and must not come to save rules
        return Decision("session")
    if word == "save":
        return Decision("always")
    return Decision("once") if word in _YES else Decision("deny", "" if word in ("n", "no") else text)


class Postponing:
    """An `Asker` that makes the task wait for `veil tasks respond`."""

    async def approve(self, approval: Approval) -> Decision:
        raise Postponed(approval)

    async def ask(self, question: Question) -> str:
        raise Postponed(question)


class Answered:
    """An `Asker` that has the answer to one request, and passes any other on."""

    def __init__(self, request: Approval | Question, answer: str, others: Asker) -> None:
        self._request: Approval | Question | None = request
        self._answer, self._others = answer, others

    async def approve(self, approval: Approval) -> Decision:
        asked = self._request
        if isinstance(asked, Approval) and asked.call == approval.call:
            self._request = None
            return decision(self._answer)
        return await self._others.approve(approval)

    async def ask(self, question: Question) -> str:
        if isinstance(self._request, Question) and asked_about(self._request) == question.call_id:
            self._request = None
            return self._answer
        return await self._others.ask(question)
