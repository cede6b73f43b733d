"""`veil continue`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from typer.core import TyperCommand

from veil.cli import native
from veil.cli.background import Background, queue_task
from veil.cli.flags import Judging, SessionFlags, TurnFlags
from veil.cli.foreground import Format, Watcher, run_task
from veil.cli.inputs import read_schema
from veil.cli.options import Common, grouped, new_app
from veil.cli.output import err
from veil.core.errors import UsageError
from veil.core.tasks import Task, TurnOptions
from veil.core.wording import one_line

if TYPE_CHECKING:
    from veil.relay.records import Records
    from veil.relay.relay import Relay, ToChat
    from veil.runtime.runtime import Runtime

app = new_app()

_FOR_A_NEW_TURN = {
    **dict.fromkeys(("--image", "--stdin"), "has its prompt. Send more with `veil task --continue`"),
    **dict.fromkeys(("--worktree", "--race"), "has begun in this folder. Start it anew with `veil task`"),
    "--batch": "is one task. Run the same `veil task --batch` again to finish a batch",
}
"""The flags of `task` that shape how a turn begins, and why an open one cannot take them."""


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for flag in (word.partition("=")[0] for word in args):
            if why := _FOR_A_NEW_TURN.get(flag):
                raise UsageError(f"Leave {flag} out: an open turn {why}.")
        return super().parse_args(ctx, args)


@app.command("continue", cls=_Command)
@grouped
def carry_on(
    *,
    conversation: SessionFlags,
    choices: TurnFlags,
    judging: Judging,
    format: Format,
    background: Background = False,
    common: Common,
) -> None:
    """Finish the open turn of this folder's latest session, from Veil, Claude Code or Codex.

    With no terminal, or with --json, it ends as `veil task` does.
    """
    options = judging.added_to(choices.options(read_schema(format.output_schema)))
    if background:
        queue_task(common, format, lambda runtime: _in_background(runtime, conversation, options))
    if native.has_terminal() and format == Format():
        native.relay(common, lambda relay: _attended(relay, conversation, options))
    run_task(common, format, lambda runtime, watcher: _unattended(runtime, watcher, conversation, options))


async def _find(records: "Records", conversation: SessionFlags) -> tuple[str, bool]:
    """The session, and whether it was last in a CLI's own UI. A limit that it hit there is noted."""
    from veil_engines.uis import CLIS

    if conversation.session:
        session_id = (await records.runtime.sessions.get(conversation.session)).session_id
        await records.linked.catch_up(session_id)
    else:
        session_id = await records.latest()
    err(f"Session {session_id}: {one_line((await records.runtime.sessions.get(session_id)).title)}", "dim")
    if (link := await records.last_link(session_id)) and await records.note_limit(link):
        title = CLIS[link.type].title
        err(f"{title} has hit a limit. {link.limit}", "yellow")
        err(f"If that session is still open in {title}, quit it, or it may go on by itself.", "dim")
    return session_id, link is not None


async def _open_turn(runtime: "Runtime", conversation: SessionFlags) -> tuple[Task, str]:
    """With its folder."""
    from veil.relay.records import Records

    records = Records(runtime)
    session_id, _ = await _find(records, conversation)
    place = records.place((await runtime.sessions.get(session_id)).cwd)
    if (task := await records.linked.open_turn(session_id, place)) is None:
        raise UsageError(f"The last turn is finished. Go on with `veil task PROMPT --session {session_id}`.")
    return task, place.cwd


async def _unattended(
    runtime: "Runtime", watcher: Watcher, conversation: SessionFlags, options: TurnOptions
) -> Task:
    task, watcher.progress.cwd = await _open_turn(runtime, conversation)
    async with runtime.session(task.session_id, conversation.agent, "task") as session:
        return await session.resume(task.task_id, options, listener=watcher).result()


async def _in_background(runtime: "Runtime", conversation: SessionFlags, options: TurnOptions) -> Task:
    if conversation.agent:
        raise UsageError("A worker keeps the session's agent. Leave --agent or --background out.")
    task, _ = await _open_turn(runtime, conversation)
    return await runtime.queue.requeue(task.task_id, options)


async def _attended(relay: "Relay", conversation: SessionFlags, options: TurnOptions) -> "int | ToChat":
    from veil.relay.relay import Leg, ToChat
    from veil.runtime.stored.linked import is_open

    records = await relay.records()
    session_id, from_ui = await _find(records, conversation)
    info = await records.runtime.sessions.get(session_id)
    place = records.place(info.cwd)
    routes = await records.candidates(place.cwd, options=options)
    # Only Veil's own loop keeps to limits and agents.
    plain = replace(options, provider=None, model=None, effort=None, permission_mode=None) == TurnOptions()
    if not (from_ui and routes and plain) or conversation.agent:
        return ToChat(session_id, options, await records.linked.open_turn(session_id, place) is not None)
    config = await records.runtime.configuration(place)
    mode = options.permission_mode or await records.mode(session_id, config)
    err((await records.standing(session_id, place.cwd))[0], "dim")
    go_on = is_open(await records.runtime.sessions.messages(session_id))
    leg = Leg(route=routes[0], cwd=place.cwd, session_id=session_id, agent=info.agent, mode=mode, go_on=go_on)
    return await relay.run(relay.no_wider(leg))
