"""Putting the gate's and the agent's questions to the person in the editor."""

from acp import RequestError, schema
from pydantic import ValidationError

from veil.acp import calls
from veil.acp.feed import Feed, plain
from veil.core.asking import Approval, Decision, Postponed, Question
from veil.core.sessions import new_id
from veil.core.wording import one_line

_NO_ANSWER = RequestError, ValidationError, ConnectionError


class EditorAsker:
    """Implements `Asker`."""

    def __init__(self, feed: Feed) -> None:
        self._feed, self._editor = feed, feed.editor

    async def approve(self, approval: Approval) -> Decision:
        """Anything but the choice of an offered permission is a denial."""
        feed, call = self._feed, approval.call
        facts = calls.facts(call, feed.cwd)
        if (shown := feed.id_of(call)) is not None:
            return await self._decide(approval, shown)
        # The call is a sub-agent's or a command's, so nothing else will open or close it here.
        shown, decision = new_id(), Decision("deny")
        feed.post(schema.ToolCallStart(tool_call_id=shown, status="pending", **facts))
        try:
            decision = await self._decide(approval, shown)
        finally:
            status: schema.ToolCallStatus = "failed" if decision.answer == "deny" else "completed"
            feed.post(schema.ToolCallProgress(tool_call_id=shown, status=status))
        return decision

    async def ask(self, question: Question) -> str:
        """With a form, if the editor has them. Otherwise the turn ends, and the next prompt is the answer."""
        if not self._editor.shows_forms:
            raise Postponed(question)
        hint = f"For example: {'; '.join(question.options)}" if question.options else None
        field = schema.ElicitationStringPropertySchema(title="Answer", description=hint)
        form = schema.ElicitationSchema(type="object", properties={"answer": field}, required=["answer"])
        mode = schema.ElicitationFormSessionMode(session_id=self._feed.session_id, requested_schema=form)
        await self._editor.flush()
        try:
            reply = await self._editor.connection.create_elicitation(question.text, mode)
        except _NO_ANSWER:
            raise Postponed(question) from None
        filled = reply.content if isinstance(reply, schema.AcceptElicitationResponse) else None
        return str((filled or {}).get("answer", ""))

    async def _decide(self, approval: Approval, shown: str) -> Decision:
        call, cwd = approval.call, self._feed.cwd
        reason = schema.ContentToolCallContent(content=schema.TextContentBlock(text=plain(approval.reason)))
        content = [*calls.proposal(call, approval.diff, cwd), reason]
        update = schema.ToolCallUpdate(tool_call_id=shown, content=content, **calls.facts(call, cwd))
        options = _options(approval)
        await self._editor.flush()
        try:
            reply = await self._editor.connection.request_permission(self._feed.session_id, update, options)
        except _NO_ANSWER:
            return Decision("deny", "The editor could not put the question to them.")
        match reply.outcome:
            case schema.AllowedOutcome(option_id="once"):
                return Decision("once")
            case schema.AllowedOutcome(option_id="session") if approval.grant:
                return Decision("session")
            case schema.AllowedOutcome(option_id="always") if approval.savable:
                return Decision("always")
        return Decision("deny")


def _options(approval: Approval) -> list[schema.PermissionOption]:
    rule = one_line(approval.grant or "", 300)
    once, session, reject = "Allow once", f"Allow {rule} for this session", "Reject"
    if approval.plan is not None:
        once, session, reject = "Carry it out, asking first", "Carry it out, accepting edits", "Keep planning"
    option = schema.PermissionOption
    options = [option(option_id="once", name=once, kind="allow_once")]
    if approval.grant:
        options.append(option(option_id="session", name=session, kind="allow_always"))
    if approval.savable:
        options.append(option(option_id="always", name=f"Always allow {rule} here", kind="allow_always"))
    return [*options, option(option_id="reject", name=reject, kind="reject_once")]
