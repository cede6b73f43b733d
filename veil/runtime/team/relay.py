"""How the questions and approvals of a child reach whoever answers for its parent."""

from dataclasses import replace

import anyio

from veil.core.asking import Approval, Asker, Decision, Postponed, Question


class Relay:
    """The `Asker` of a child that its parent waits for.

    A request goes up under the id of the parent's call. If it is put off there, both tasks wait, and
    resuming the parent runs that call again, which brings the answer down to the child.
    """

    def __init__(
        self, above: Asker | None, call_id: str, agent: str, lock: anyio.Lock, questions: bool
    ) -> None:
        self.postponed: Postponed | None = None
        """What the parent must stop with."""
        self._above, self._call_id, self._agent = above, call_id, agent
        self._lock, self._questions = lock, questions

    async def approve(self, approval: Approval) -> Decision:
        if self._above is None:
            return Decision("deny", "It needs approval, and nobody is here to give it.")
        call, reason = replace(approval.call, id=self._call_id), f"For agent {self._agent}: {approval.reason}"
        try:
            async with self._lock:
                return await self._above.approve(replace(approval, call=call, reason=reason))
        except Postponed as postponed:
            self.postponed = postponed
            raise Postponed(approval) from None

    async def ask(self, question: Question) -> str:
        if self._above is None or not self._questions:
            raise Postponed(question)  # for the parent's agent to answer
        try:
            async with self._lock:
                return await self._above.ask(replace(question, call_id=self._call_id))
        except Postponed as postponed:
            self.postponed = postponed
            raise Postponed(question) from None
