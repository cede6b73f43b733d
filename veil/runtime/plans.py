"""The way out of plan mode: the agent presents a plan, and a person approves, edits or returns it."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from veil.core.asking import PLAN_TOOL, Approval
from veil.core.errors import ToolError, UsageError
from veil.core.messages import ToolCall
from veil.core.tools import Tool, ToolContext
from veil.runtime.pool import SessionPool
from veil.tools.function import Arguments, tool

_EDITS = "write_file(./**)"
"""As a grant, what `acceptEdits` allows."""


class PlanArguments(Arguments):
    plan: str = Field(min_length=1, max_length=100_000, description="The whole plan, in Markdown.")


def plan_tool(pool: SessionPool) -> Tool:
    @tool(PlanArguments, "internal")
    async def present_plan(arguments: PlanArguments, context: ToolContext) -> str:
        """Show the user your finished plan. If they approve it, plan mode ends and you carry it out.

        Use it for work that changes something, not to answer a question.
        """
        session = pool.running(context.session_id)
        turn = session.turn if session else None
        if session is None or turn is None or turn.harness.mode != "plan":
            raise ToolError("You are not in plan mode, so there is nothing to approve. Go on with the work.")
        if context.asker is None or not turn.harness.attended:
            raise ToolError("Nobody is there to approve a plan. Give it as your answer.")
        plan = context.redact(arguments.plan)
        call = ToolCall(context.call_id, PLAN_TOOL, {"plan": plan})
        approval = Approval(call, "Approving the plan ends plan mode.", grant=_EDITS, plan=plan)
        while (decision := await context.asker.approve(approval)).answer != "deny":
            changes: dict[str, Any] = {
                "permission_mode": "default" if decision.answer == "once" else "acceptEdits"
            }
            if decision.provider:
                changes |= {"prefer": decision.provider, "provider": None, "model": None}
            try:
                await session.choose(**changes)
            except UsageError as error:
                approval = replace(approval, reason=str(error), plan=decision.plan or approval.plan)
                continue
            if decision.provider:
                session.hand_over()
            approved = "The user approved the plan, and plan mode has ended. Carry it out now."
            return approved + _as_edited(plan, decision.plan or approval.plan)
        advice = (
            f"They say: {decision.reason}\n\nRevise it, and present it again."
            if decision.reason
            else "Ask what they want changed."
        )
        returned = f"The user did not approve the plan, and you are still in plan mode. {advice}"
        return returned + _as_edited(plan, decision.plan or approval.plan)

    return present_plan


def _as_edited(plan: str, edited: str | None) -> str:
    if edited is None or edited.strip() == plan.strip():
        return ""
    return f"\n\nThey have edited it. Their version takes the place of yours:\n\n{edited}"
