"""`veil tasks`."""

from typing import TYPE_CHECKING, Annotated

import typer

from veil.cli import changes, describe
from veil.cli.background import Background, follow_task, queue_task
from veil.cli.changes import TaskId
from veil.cli.flags import Judging, SessionFlags, TurnFlags
from veil.cli.foreground import Format, Watcher, explain, print_answer, run_task
from veil.cli.inputs import read_schema
from veil.cli.options import Common, Json, PageFlags, grouped, new_app
from veil.cli.output import err, out, out_json, out_table
from veil.cli.running import run
from veil.core.errors import UsageError, VeilError
from veil.core.tasks import Task
from veil.core.wording import call_line, count, one_line

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime

app = new_app(invoke_without_command=True)


@app.callback()
@grouped
def _tasks(*, context: typer.Context, json: Json = False, common: Common) -> None:
    if context.invoked_subcommand is None:
        _list(common, PageFlags(), None, json)


@app.command("list")
@grouped
def list_tasks(
    *,
    session: Annotated[str | None, typer.Option(metavar="ID", help="Only this session's.")] = None,
    page: PageFlags,
    json: Json = False,
    common: Common,
) -> None:
    """List the tasks, newest first."""
    _list(common, page, session, json)


def _list(common: Common, page: PageFlags, session: str | None, json: bool) -> None:
    async def read(runtime: "Runtime") -> list[Task]:
        session_id = None if session is None else (await runtime.sessions.get(session)).session_id
        return list(await runtime.tasks.list(page.limit, page.offset, session_id=session_id))

    tasks = run(common, read)
    if json:
        out_json(tasks)
        return
    out_table(
        ("task", "status", "updated", "provider", ">cost", "prompt"),
        (
            (
                task.task_id,
                describe.status(task),
                describe.moment(task.updated_at),
                f"race, {task.provider or 'none'} chosen" if task.race else task.provider,
                describe.dollars(task.usage.cost_usd, task.usage.estimated),
                one_line(task.title, 50),
            )
            for task in tasks
        ),
        empty='There are no tasks. Start one with `veil task "..."`.',
    )


@app.command()
@grouped
def show(*, id: TaskId, json: Json = False, common: Common) -> None:
    """Show a task's state, attempts and answer."""
    task = run(common, lambda runtime: runtime.tasks.get(id))
    if json:
        out_json(task)
        return
    since = "" if task.sleeping_until else f" {describe.moment(task.updated_at)}"
    facts = [
        ("Task", f"{task.task_id}, {describe.status(task)}{since}"),
        ("Session", f"{task.session_id}, agent {task.agent}"),
        ("Prompt", task.title),
        ("Used", f"{count(task.steps, 'step')}, {describe.spent(task.usage)}"),
    ]
    if task.worktree:
        facts.append(("Worktree", f"{task.worktree}, on {task.branch}"))
    if task.verified is not None:
        facts.append(("Check", "passed" if task.verified else "not passed"))
    for attempt in task.attempts:
        failure = f": {attempt.error.kind}: {attempt.error.message}" if attempt.error else ""
        facts.append(("Attempt", describe.route(attempt.provider, attempt.model) + failure))
    facts += [
        ("Denied", f"{call_line(denial.call)}: {denial.reason}")
        for denial in (*task.denied, *task.subagent_denied)
    ]
    for name, text in facts:
        out(f"{name:<9}{one_line(text, 400)}")
    if task.output is not None or task.race:
        out()
        print_answer(task)
    explain(task)


@app.command()
@grouped
def resume(
    *,
    id: TaskId,
    conversation: SessionFlags,
    choices: TurnFlags,
    judging: Judging,
    format: Format,
    background: Background = False,
    common: Common,
) -> None:
    """Carry a stopped task on from its stored messages.

    It runs in its own folder, on any provider. The flags override those that it was started with.
    """
    options = judging.added_to(choices.options(read_schema(format.output_schema)))

    async def start(runtime: "Runtime", watcher: Watcher) -> Task:
        task = await runtime.tasks.get(id)
        session_id = await conversation.session_id(runtime) or ""
        if conversation.agent not in (None, task.agent) or not task.session_id.startswith(session_id):
            raise UsageError(
                f"Task {task.task_id} keeps its agent and its session. "
                f"For another agent, use `veil task --session {task.session_id} --agent NAME`."
            )
        request = await runtime.tasks.request(task.task_id)
        watcher.progress.cwd = request.place.cwd
        watcher.structured |= request.options.output_schema is not None
        return await runtime.resume(task.task_id, options, listener=watcher)

    if background:
        queue_task(common, format, lambda runtime: runtime.queue.requeue(id, options))
    run_task(common, format, start)


@app.command()
@grouped
def follow(*, id: TaskId, json: Json = False, common: Common) -> None:
    """Watch a task until it stops, and print its answer. Ctrl-C leaves it running."""
    follow_task(common, id, json)


@app.command()
@grouped
def respond(
    *,
    id: TaskId,
    text: Annotated[str, typer.Argument(help="The answer. For an approval: yes, always, no, or why not.")],
    json: Json = False,
    common: Common,
) -> None:
    """Answer a waiting task. It goes on in the background."""
    queue_task(common, Format(json=json), lambda runtime: runtime.queue.respond(id, text))


@app.command()
@grouped
def cancel(*, id: TaskId, json: Json = False, common: Common) -> None:
    """Stop a task, whichever process runs it."""
    task = run(common, lambda runtime: runtime.tasks.stop(id))
    if task.status in ("queued", "running"):
        raise VeilError(f"Task {task.task_id} was asked to stop, but its process has not answered yet.")
    if json:
        out_json(task)
    elif task.status == "cancelled":
        out(f"Cancelled task {task.task_id}.")
        err(f"Resume with: veil tasks resume {task.task_id}", "dim")
    else:
        out(f"Task {task.task_id} had {task.status} before it could be stopped.")


app.command("diff")(changes.task_diff)
app.command("pick")(changes.pick)
app.command("apply")(changes.apply)
app.command("discard")(changes.discard)
