"""`veil sessions`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from veil.cli import changes, describe, native, transfer
from veil.cli.options import Common, Json, PageFlags, SessionId, grouped, new_app
from veil.cli.output import out, out_json, out_table
from veil.cli.running import run, working_folder
from veil.cli.transcript import print_transcript
from veil.core.errors import UsageError
from veil.core.sessions import Rewind, Rewound, SessionInfo
from veil.core.usage import Usage
from veil.core.wording import count, one_line

if TYPE_CHECKING:
    from veil.core.sessions import Branch, SessionRecord
    from veil.runtime.runtime import Runtime

app = new_app(invoke_without_command=True)

_EVERY = 10**9


@app.callback()
@grouped
def _sessions(*, context: typer.Context, json: Json = False, common: Common) -> None:
    if context.invoked_subcommand is None:
        _list(common, PageFlags(), False, json)


@app.command("list")
@grouped
def list_sessions(
    *,
    here: Annotated[bool, typer.Option("--here", help="Only those of this folder.")] = False,
    page: PageFlags,
    json: Json = False,
    common: Common,
) -> None:
    """List the sessions, the latest first."""
    _list(common, page, here, json)


def _list(common: Common, page: PageFlags, here: bool, json: bool) -> None:
    cwd = str(working_folder().resolve()) if here else None
    sessions = run(common, lambda runtime: runtime.sessions.list(page.limit, page.offset, cwd))
    if json:
        out_json(sessions)
        return
    out_table(
        ("session", "updated", "agent", "provider", "folder", "title"),
        (
            (
                info.session_id,
                describe.moment(info.updated_at),
                info.agent,
                info.provider,
                one_line(Path(info.cwd).name, 24),
                one_line(info.title, 50),
            )
            for info in sessions
        ),
        empty="There are no sessions. Start one with `veil chat`, or see `veil sessions import`.",
    )


@app.command()
@grouped
def show(
    *,
    id: SessionId,
    full: Annotated[
        bool, typer.Option("--full", help="With reasoning, and whole calls and results.")
    ] = False,
    json: Json = False,
    common: Common,
) -> None:
    """Show a session's messages, numbered."""

    async def read(runtime: "Runtime") -> "SessionRecord":
        from veil.runtime.stored.linked import LinkedSessions

        session_id = (await runtime.sessions.get(id)).session_id
        await LinkedSessions(runtime.host, runtime.config).catch_up(session_id)
        return await runtime.sessions.record(session_id)

    record = run(common, read)
    if json:
        out_json(record)
        return
    out(one_line(record.title, 200) or "(no title)", "bold")
    out(one_line(f"Session {record.session_id}, agent {record.agent}, in {record.cwd}", 1000), "dim")
    out(f"{count(record.spend.steps, 'step')}, {describe.spent(record.spend.usage)}", "dim")
    print_transcript(record.messages, record.cwd, full)


@app.command()
@grouped
def search(
    *,
    words: Annotated[list[str], typer.Argument(metavar="TEXT", help="Words that one message must have.")],
    page: PageFlags,
    json: Json = False,
    common: Common,
) -> None:
    """Find sessions by what was said and done in them."""
    if not (text := " ".join(words).strip()):
        raise UsageError("Give the words to search for.")
    most = page.offset + (page.limit or _EVERY)
    matches = run(common, lambda runtime: runtime.sessions.search(text, most))[page.offset :]
    if json:
        out_json(matches)
        return
    out_table(
        ("session", "updated", "title", ">message", "excerpt"),
        (
            (m.session_id, describe.moment(m.updated_at), one_line(m.title, 30), m.seq, m.excerpt)
            for m in matches
        ),
        empty="No message has all of these words.",
    )


@app.command()
@grouped
def tree(*, id: SessionId, json: Json = False, common: Common) -> None:
    """Show a session and its subagents', with costs."""
    root = run(common, lambda runtime: runtime.sessions.tree(id))
    if json:
        out_json(root)
        return
    total = Usage()
    for prefix, branch in _walk(root):
        info, usage = branch.session, branch.spend.usage
        total += usage
        label = one_line(f"{info.session_id} {info.agent}: {info.title}", 80)
        out(f"{prefix}{label}  ({describe.spent(usage)})")
    out(f"In all: {describe.spent(total)}", "bold")


def _walk(branch: "Branch", own: str = "", below: str = "") -> Iterator[tuple[str, "Branch"]]:
    yield own, branch
    for child in branch.children:
        joint, stem = ("└─ ", "   ") if child is branch.children[-1] else ("├─ ", "│  ")
        yield from _walk(child, below + joint, below + stem)


@app.command()
@grouped
def fork(
    *,
    id: SessionId,
    at: Annotated[int | None, typer.Option(metavar="N", help="The last message to copy.")] = None,
    json: Json = False,
    common: Common,
) -> None:
    """Copy a session into a new one, and print its id."""
    info = run(common, lambda runtime: runtime.sessions.fork(id, at))
    _report(info, json, info.session_id)


@app.command()
@grouped
def rewind(
    *,
    id: SessionId,
    to: Annotated[int | None, typer.Option(metavar="N", help="The last message to keep.")] = None,
    files: Annotated[bool, typer.Option("--files", help="Undo their changes to files too.")] = False,
    files_only: Annotated[
        bool, typer.Option("--files-only", help="Undo those, and keep the messages.")
    ] = False,
    force: changes.Force = False,
    json: Json = False,
    common: Common,
) -> None:
    """Take back the last turn's messages, its files or both."""

    async def take_back(runtime: "Runtime") -> tuple[Rewound, int]:
        what: Rewind = "files" if files_only else "both" if files else "conversation"
        info = await runtime.files.rewind(id, to, what, force=force)
        return info, len(await runtime.sessions.messages(info.session_id))

    info, kept = run(common, take_back)
    if json or not files_only:
        _report(info, json, f"Rewound session {info.session_id} to {count(kept, 'message')}.")
    if (files or files_only) and not json:
        changes.print_written("The rewind changed", info.changes, json)


@app.command()
@grouped
def reset(*, id: SessionId, json: Json = False, common: Common) -> None:
    """Take back every message, keeping the id and title."""
    info = run(common, lambda runtime: runtime.sessions.reset(id))
    _report(info, json, f"Session {info.session_id} is empty now.")


@app.command()
@grouped
def rename(
    *,
    id: SessionId,
    title: Annotated[list[str], typer.Argument(metavar="TITLE")],
    json: Json = False,
    common: Common,
) -> None:
    """Give a session a title."""
    info = run(common, lambda runtime: runtime.sessions.rename(id, " ".join(title)))
    _report(info, json, f"Renamed session {info.session_id} to: {info.title}")


@app.command()
@grouped
def delete(*, id: SessionId, json: Json = False, common: Common) -> None:
    """Delete a session with its messages, tasks and snapshots."""
    info = run(common, lambda runtime: runtime.sessions.delete(id))
    _report(info, json, f"Deleted session {info.session_id}: {one_line(info.title)}")


def _report(info: SessionInfo, json: bool, line: str) -> None:
    if json:
        out_json(info)
    else:
        out(line)


app.command("diff")(changes.diff)
app.command("undo")(changes.undo)
app.command("redo")(changes.redo)
app.command("open")(native.open_in)
app.command("export")(transfer.export)
app.command("import")(transfer.bring_in)
