"""Tools to start tasks, and to look after them."""

from pydantic import Field

from veil.core.team import Team
from veil.core.tools import Output, Tool, ToolContext
from veil.tools.agents import MAX_TEXT, Assignment, outcome, report
from veil.tools.function import Arguments, tool


class TaskAssignment(Assignment):
    worktree: bool | None = None


class Which(Arguments):
    task_id: str | None = None
    wait: bool | None = Field(None, description="Return only when it has stopped.")


class Reply(Arguments):
    task_id: str
    answer: str = Field(max_length=MAX_TEXT)


class Several(Arguments):
    task_ids: list[str] = Field(min_length=1, max_length=50)


def task_tools(team: Team) -> tuple[Tool, ...]:
    @tool(TaskAssignment, "internal", resumable=True)
    async def task_create(arguments: TaskAssignment, context: ToolContext) -> str:
        """Start an agent in the background, for work that goes on beside yours or after your turn.

        `worktree` gives it a git branch of its own. Get its result with task_status.
        """
        return report(await team.create(context, arguments.agent, arguments.prompt, bool(arguments.worktree)))

    @tool(TaskAssignment, "internal", parallel=True, resumable=True)
    async def task_spawn(arguments: TaskAssignment, context: ToolContext) -> Output:
        """Like task_create, but wait for its result or its question to you."""
        return outcome(await team.spawn(context, arguments.agent, arguments.prompt, bool(arguments.worktree)))

    @tool(Which, "internal", parallel=True, resumable=True)
    async def task_status(arguments: Which, context: ToolContext) -> str:
        """Get the state or the result of a background task, or of all that you started."""
        found = await team.status(context, arguments.task_id)
        if arguments.wait and found:
            found = await team.wait(context, [task.task_id for task in found])
        return "\n\n".join(map(report, found)) or "You have started no task."

    @tool(Reply, "internal", resumable=True)
    async def task_respond(arguments: Reply, context: ToolContext) -> Output:
        """Answer a task's question, and wait for it."""
        return outcome(await team.respond(context, arguments.task_id, arguments.answer))

    @tool(Several, "internal", parallel=True, resumable=True)
    async def task_subscribe(arguments: Several, context: ToolContext) -> str:
        """Wait for tasks, and get their results."""
        return "\n\n".join(map(report, await team.wait(context, arguments.task_ids)))

    return task_create, task_spawn, task_status, task_respond, task_subscribe
