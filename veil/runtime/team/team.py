"""The runtime's side of the team tools: who may start and reach whom, and within what bounds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import anyio

from veil.core.asking import Question
from veil.core.errors import ChainExhausted, NotFound, ToolError, UsageError, ungrouped
from veil.core.sessions import SessionInfo, derived_id
from veil.core.tasks import AgentMode, Authority, Task, TaskRequest, TurnOptions
from veil.core.tools import ToolContext
from veil.runtime import routing
from veil.runtime.configurations import Configurations
from veil.runtime.pool import SessionPool
from veil.runtime.queue.queue import Queue
from veil.runtime.stored.sessions import StoredSessions
from veil.runtime.stored.tasks import StoredTasks, new_task
from veil.runtime.team.waiting import Waiting
from veil.runtime.turn.harness import check_options
from veil.runtime.turn.turn import RunningTurn
from veil.settings.loading import Configuration
from veil.store import sessions, tasks
from veil.store.database import write


@contextmanager
def _for_the_model() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise ToolError(str(error)) from None


class AgentTeam:
    """A `Team`. The task that a call starts has an id derived from that call, so a resumed call finds it."""

    def __init__(
        self,
        configurations: Configurations,
        pool: SessionPool,
        sessions: StoredSessions,
        tasks: StoredTasks,
        queue: Queue,
    ) -> None:
        self._configurations, self._pool, self._sessions = configurations, pool, sessions
        self._tasks, self._queue, self._waiting = tasks, queue, Waiting(pool, tasks)

    async def consult(self, context: ToolContext, agent: str | None, prompt: str) -> Task:
        task = await self._start(context, agent, "subagent", prompt, worktree=False)
        return await self._wait(context, task)

    async def spawn(self, context: ToolContext, agent: str | None, prompt: str, worktree: bool) -> Task:
        task = await self._start(context, agent, "task", prompt, worktree)
        return await self._wait(context, task)

    async def create(self, context: ToolContext, agent: str | None, prompt: str, worktree: bool) -> Task:
        queue = await self._queue.choose()
        task = await self._start(context, agent, "task", prompt, worktree, queue)
        await self._queue.put(task.task_id, queue)
        return task

    async def message(self, context: ToolContext, session_id: str, text: str) -> Task:
        if (task := await self._started_by(context)) is None:
            target, last = await self._teammate(context, session_id)
            if target.parent_id is None:
                raise ToolError("That session is the user's, and waits for its agents. Use agent_send.")
            if last.status == "waiting" or (last.status == "queued" and target.task_id is None):
                raise ToolError(
                    f"Its task {last.task_id} is {last.status}. See to that first: task_subscribe."
                )
            task = await self._follow_up(context, target, last, text)
        try:
            return await self._wait(context, task)
        except ToolError:
            await self._tasks.move(task, "cancelled")
            raise

    async def send(self, context: ToolContext, session_id: str, text: str) -> Task | None:
        target, last = await self._teammate(context, session_id)
        if target.parent_id is None or last.status in ("queued", "running", "waiting"):
            with _for_the_model():
                await self._sessions.post(target.session_id, self._signed(context, text))
            return None
        queue = await self._queue.choose()
        task = await self._follow_up(context, target, last, text, queue)
        await self._queue.put(task.task_id, queue)
        return task

    async def status(self, context: ToolContext, task_id: str | None) -> Sequence[Task]:
        if task_id is not None:
            return [await self._task(context, task_id)]
        ids = await self._turn(context).state.log.host.database.run(
            tasks.started_from, context.session_id, 50
        )
        return (await self._tasks.list(ids=ids))[::-1]

    async def respond(self, context: ToolContext, task_id: str, answer: str) -> Task:
        turn = self._turn(context)
        task = await self._task(context, task_id)
        if (await self._sessions.get(task.session_id)).parent_id != context.session_id:
            raise ToolError("You can answer only the tasks that you started.")
        if task.status == "waiting" and isinstance(task.pending, Question) and task.mode != "subagent":
            await self._tasks.answer(task, turn.state.redact(answer))
        return await self._wait(context, task, queued=True)

    async def wait(self, context: ToolContext, task_ids: Sequence[str]) -> Sequence[Task]:
        found = {task.task_id: task for task in [await self._task(context, id) for id in task_ids]}

        async def wait(task: Task) -> None:
            found[task.task_id] = await self._wait(context, task, queued=True)

        with ungrouped():
            async with anyio.create_task_group() as group:
                for task in list(found.values()):
                    group.start_soon(wait, task)
        return list(found.values())

    async def _wait(self, context: ToolContext, task: Task, *, queued: bool = False) -> Task:
        """If the task's providers are spent, and so the waiter's, both stop. A resume goes on with both."""
        turn = self._turn(context)
        if task.status == "failed" and task.resets_at is not None:
            await self._revive(turn, task)
        task = await self._waiting.wait(turn, context, task, queued=queued)
        spent = {attempt.provider for attempt in task.attempts if attempt.error}
        if task.status == "failed" and task.error and task.resets_at and await turn.failover.is_spent(spent):
            raise ChainExhausted(task.error.kind, task.error.message, task.resets_at)
        return task

    async def _revive(self, parent: RunningTurn, task: Task) -> None:
        """Under the parent's choice of provider, which may be a new one."""
        request = await self._tasks.request(task.task_id)
        with _for_the_model():
            info, _, config = await self._pool.locate(task.session_id, task.agent, task.mode, request.place)
            chosen = replace(_options(config, parent, info), permission_mode=None)
        request = replace(request, options=request.options.overridden(chosen))
        await parent.state.log.commit(also=[write(tasks.requeue, task, request, None)])

    def _turn(self, context: ToolContext) -> RunningTurn:
        session = self._pool.running(context.session_id)
        if session is None or session.turn is None:
            raise ToolError("Only an agent in a running turn can use this tool.")
        return session.turn

    def _id_for(self, context: ToolContext) -> str:
        """Some servers use the same call id in every step, so the call's message counts too."""
        holders = (m for m in reversed(context.messages()) if any(c.id == context.call_id for c in m.calls))
        return derived_id(context.session_id, next((m.seq for m in holders), 0), context.call_id)

    async def _started_by(self, context: ToolContext) -> Task | None:
        with suppress(NotFound):
            return await self._tasks.get(self._id_for(context))
        return None

    async def _start(
        self,
        context: ToolContext,
        agent: str | None,
        mode: AgentMode,
        prompt: str,
        worktree: bool,
        queue: str | None = None,
    ) -> Task:
        if task := await self._started_by(context):
            return task
        turn = self._turn(context)
        with _for_the_model():
            place = (
                await self._pool.new_worktree(turn.state.request.place)
                if worktree
                else turn.state.request.place
            )
            info, place, config = await self._pool.locate(None, agent, mode, place)
            request = TaskRequest(prompt=prompt, options=_options(config, turn, info), place=place)
            return await self._add(
                context, config, replace(info, parent_id=context.session_id), request, queue
            )

    async def _follow_up(
        self, context: ToolContext, target: SessionInfo, last: Task, text: str, queue: str | None = None
    ) -> Task:
        """A further turn, under the bounds of both the session and the sender."""
        with _for_the_model():
            earlier = await self._tasks.request(last.task_id)
            config = await self._configurations.get(earlier.place)
            prompt = text if target.parent_id == context.session_id else self._signed(context, text)
            request = replace(earlier, prompt=prompt, expand=False, images=(), allowances=())
            return await self._add(context, config, target, request, queue)

    async def _add(
        self,
        context: ToolContext,
        config: Configuration,
        info: SessionInfo,
        request: TaskRequest,
        queue: str | None,
    ) -> Task:
        turn = self._turn(context)
        agent = turn.harness.agent
        rules = turn.harness.options.allow, turn.harness.options.deny
        command = turn.harness.command.skill.name if turn.harness.command else None
        own = Authority(agent.name, agent.mode, turn.harness.mode, context.session_id, *rules, command)
        line = (*turn.state.request.ancestors, own)
        deepest = min(config.agent(above.agent, above.mode).limits.max_depth for above in line)
        if len(line) > deepest:
            raise ToolError(f"Agents may be nested only {deepest} deep (limits.max_depth). Do this yourself.")
        check_options(config, info, request.options)
        request = replace(
            request,
            prompt=turn.state.redact(request.prompt),
            ancestors=(*line, *(above for above in request.ancestors if above not in line)),
            allowances=turn.meter.allowances,
        )
        task = new_task(info, request, self._id_for(context), turn.state.task.task_id)
        # Under the parent's lease: one that has lost it starts nobody.
        await turn.state.log.commit(also=[write(sessions.add_task, info, task, request, queue)])
        return task

    def _signed(self, context: ToolContext, text: str) -> str:
        sender = f"From the agent {context.agent} (session_id {context.session_id}), not from the user:"
        return f"{sender}\n\n{self._turn(context).state.redact(text)}"

    async def _task(self, context: ToolContext, task_id: str) -> Task:
        with suppress(NotFound):
            task = await self._tasks.get(task_id)
            if await self._root(task.session_id) == await self._root(context.session_id):
                return task
        raise ToolError(f"Your team has no task {task_id[:40]!r}. task_status lists those that you started.")

    async def _teammate(self, context: ToolContext, session_id: str) -> tuple[SessionInfo, Task]:
        """With its newest task."""
        with suppress(NotFound):
            target = await self._sessions.get(session_id)
            if target.session_id == context.session_id:
                raise ToolError("That is your own session.")
            if await self._root(target.session_id) == await self._root(context.session_id):
                found = await self._tasks.list(session_id=target.session_id)
                return target, next((t for t in found if t.status in ("running", "waiting")), found[0])
        raise ToolError(f"Your team has no session {session_id[:40]!r}. task_status lists those you started.")

    async def _root(self, session_id: str) -> str:
        with suppress(NotFound):  # a deleted session still unites its children
            while parent_id := (await self._sessions.get(session_id)).parent_id:
                session_id = parent_id
        return session_id


def _options(config: Configuration, parent: RunningTurn, child: SessionInfo) -> TurnOptions:
    """A child takes its parent's provider and permission mode only where it has none of its own."""
    agent, above = config.agent(child.agent, child.mode), parent.harness.options
    options = TurnOptions(wait=above.wait, allow=above.allow)
    if agent.name not in config.settings.routing.per_agent:
        model = None if agent.model or agent.models else above.model
        same_chain = (
            above.provider
            or above.prefer
            or parent.harness.agent.name not in config.settings.routing.per_agent
        )
        options = replace(
            options, provider=above.provider, prefer=above.prefer, model=model if same_chain else None
        )
    if agent.permission_mode or routing.chain(config, agent, options)[0].settings.permission_mode:
        return options
    return replace(options, permission_mode=parent.harness.mode)
