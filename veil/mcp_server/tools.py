"""The tools that a calling agent gets. Each docstring here is written for that agent."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any

import anyio
from pydantic import BaseModel, Field

from veil.core.messages import JsonObject
from veil.core.tasks import PermissionMode, Task, TurnOptions
from veil.mcp_server import bounds, waiting
from veil.mcp_server.jobs import Job, Jobs
from veil.runtime import catalog
from veil.runtime.catalog import ListedAgent
from veil.tools.function import Arguments

WAIT = 30
"""Seconds. Clients commonly give up on a call after 60."""

Name = Annotated[str, Field(min_length=1, max_length=200)]


@dataclass(frozen=True, slots=True)
class CallContext:
    """The surroundings of one call."""

    jobs: Jobs
    report: waiting.Report
    began: float


@dataclass(frozen=True, slots=True)
class AgentList:
    agents: list[ListedAgent]
    providers: list[str]
    permission_mode: PermissionMode
    """The most that any task here may do."""
    cwd: str


class Patience(Arguments):
    wait: float = Field(
        WAIT,
        ge=0,
        le=3600,
        description="Seconds to wait for the task to stop. It keeps running after that. 0 returns at once. "
        "Go above 50 only if your client allows calls that long.",
    )


class TurnArguments(Patience):
    prompt: str = Field(description="What to do. The agent sees nothing of your conversation, so say it all.")
    provider: Name | None = Field(None, description="Run on this provider alone, with no failover.")
    permission_mode: PermissionMode | None = Field(
        None, description="A stricter mode than the server's, such as plan to change nothing."
    )
    output_schema: JsonObject | None = Field(
        None, description="A JSON Schema. `output` is then such a value."
    )
    max_steps: int | None = Field(None, gt=0, le=10**9, description="Stop after this many model calls.")
    max_usd: float | None = Field(None, gt=0, le=10**9, description="Stop after this many dollars.")

    def options(self) -> TurnOptions:
        return TurnOptions(**{name: getattr(self, name) for name in _OPTIONS})


_OPTIONS = "provider", "permission_mode", "output_schema", "max_steps", "max_usd"


class Start(TurnArguments):
    agent: Name | None = Field(None, description="One from list_agents. Leave it out for the default one.")


class Continuation(TurnArguments):
    session_id: Name


class Named(Arguments):
    task_id: Name


class Awaited(Patience, Named):
    pass


class AnswerArguments(Awaited):
    answer: str = Field(min_length=1, max_length=100_000)


async def list_agents(arguments: Arguments, call: CallContext) -> AgentList:
    """List the agents that can take a task, each with its providers in the order of failover."""
    config = await call.jobs.runtime.configuration()
    mode = bounds.widest_mode(config, call.jobs.flags)
    return AgentList(catalog.listed(config, "task"), list(config.settings.providers), mode, str(config.cwd))


async def start_task(arguments: Start, call: CallContext) -> Task:
    """Give a job to a Veil agent, which works on the project's files in a new session.

    Returns the task. If its status is `completed`, `output` is the answer. If `running`, call wait_task.
    If `waiting`, `pending` is a question for answer_question. `denied` lists the calls that its
    permissions refused, which you cannot approve.
    """
    job = await call.jobs.start(arguments.prompt, arguments.options(), arguments.agent, None)
    return await _attend(job, arguments, call)


async def continue_session(arguments: Continuation, call: CallContext) -> Task:
    """Give a further job to an earlier task's session, whose agent remembers it all. Returns a new task."""
    job = await call.jobs.start(arguments.prompt, arguments.options(), None, arguments.session_id)
    return await _attend(job, arguments, call)


async def wait_task(arguments: Awaited, call: CallContext) -> Task:
    """Wait for a task to stop, and return it as it then is. Call again while its status is `running`."""
    task = await call.jobs.task(arguments.task_id)
    after = (await call.jobs.session(task.session_id)).last_seq
    return await waiting.wait(call.jobs, task, after, call.began + arguments.wait, call.report)


async def answer_question(arguments: AnswerArguments, call: CallContext) -> Task:
    """Answer the question in a waiting task's `pending`, so that it goes on. This cannot approve a call."""
    job = await call.jobs.resume(await call.jobs.task(arguments.task_id), arguments.answer)
    return await _attend(job, arguments, call)


async def resume_task(arguments: Awaited, call: CallContext) -> Task:
    """Carry on a task that was interrupted, cancelled, failed or stopped by a limit. No call runs twice."""
    return await _attend(await call.jobs.resume(await call.jobs.task(arguments.task_id)), arguments, call)


async def cancel_task(arguments: Named, call: CallContext) -> Task:
    """Stop a task and the commands that it is running. What it has changed stays changed."""
    task = await call.jobs.task(arguments.task_id)
    task = await call.jobs.runtime.tasks.stop(task.task_id)
    with anyio.move_on_after(call.began + WAIT - anyio.current_time()):
        await call.jobs.runtime.tasks.wait(task.task_id)
    return task


async def _attend(job: Job, arguments: Patience, call: CallContext) -> Task:
    try:
        return await waiting.wait(call.jobs, job.task, job.after, call.began + arguments.wait, call.report)
    except anyio.get_cancelled_exc_class():
        job.turn.stop()  # the caller has given up, and may never learn the id with which to stop it
        raise


@dataclass(frozen=True, slots=True)
class ServedTool:
    run: Callable[[Any, CallContext], Awaitable[Task | AgentList]]
    arguments: type[BaseModel]
    result: type = Task
    read_only: bool = False


TOOLS = {
    entry.run.__name__: entry
    for entry in (
        ServedTool(list_agents, Arguments, AgentList, read_only=True),
        ServedTool(start_task, Start),
        ServedTool(wait_task, Awaited, read_only=True),
        ServedTool(continue_session, Continuation),
        ServedTool(answer_question, AnswerArguments),
        ServedTool(resume_task, Awaited),
        ServedTool(cancel_task, Named),
    )
}
