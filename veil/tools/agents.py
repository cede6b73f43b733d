"""Tools to hand work to other agents, and to talk with them."""

import json

from pydantic import Field

from veil.core.asking import Question
from veil.core.tasks import Task
from veil.core.team import Team
from veil.core.tools import Output, Tool, ToolContext
from veil.core.wording import clock
from veil.tools.function import Arguments, tool

MAX_TEXT = 1_000_000


class Assignment(Arguments):
    prompt: str = Field(min_length=1, max_length=MAX_TEXT)
    agent: str | None = None


class Letter(Arguments):
    session_id: str
    message: str = Field(min_length=1, max_length=MAX_TEXT)


def report(task: Task) -> str:
    """A task's answer or its state, and the ids by which to go on with it."""
    lines = []
    if task.output is not None:
        lines.append(task.output if isinstance(task.output, str) else json.dumps(task.output))
    if task.error is not None:
        lines.append(task.error.message)
    if task.status == "waiting" and isinstance(task.pending, Question):
        options = f" ({' / '.join(task.pending.options)})" if task.pending.options else ""
        lines.append(f"It asks: {task.pending.text}{options}\nAnswer with task_respond.")
    elif task.status == "waiting":
        lines.append(f"It needs an approval, which only the user can give: veil tasks respond {task.task_id}")
    if task.sleeping_until:
        lines.append(f"It sleeps until {clock(task.sleeping_until)}.")
    if task.denied:
        lines.append(f"It was denied: {', '.join(dict.fromkeys(d.call.name for d in task.denied))}.")
    if task.worktree:
        lines.append(f"It works in {task.worktree}, on the branch {task.branch}.")
    ids = f"[{task.agent}: {task.status}; task_id {task.task_id}, session_id {task.session_id}]"
    return "\n\n".join([*lines, ids])


def outcome(task: Task) -> Output:
    return Output(report(task), is_error=task.status not in ("completed", "waiting"))


def agent_tools(team: Team) -> tuple[Tool, ...]:
    @tool(Assignment, "internal", parallel=True, resumable=True)
    async def agent_spawn(arguments: Assignment, context: ToolContext) -> Output:
        """Have a subagent do a job now, and get its answer. It sees only the prompt.

        Use it for a search or a piece of work whose details you do not need. Several calls run side by side.
        """
        return outcome(await team.consult(context, arguments.agent, arguments.prompt))

    @tool(Letter, "internal", parallel=True, resumable=True)
    async def agent_message(arguments: Letter, context: ToolContext) -> Output:
        """Go on with an agent that has answered: it remembers its work. Waits for its next answer."""
        return outcome(await team.message(context, arguments.session_id, arguments.message))

    @tool(Letter, "internal")
    async def agent_send(arguments: Letter, context: ToolContext) -> str:
        """Tell an agent something while it works, without waiting for an answer."""
        task = await team.send(context, arguments.session_id, arguments.message)
        return "It gets the message at its next step." if task is None else report(task)

    return agent_spawn, agent_message, agent_send
