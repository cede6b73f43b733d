"""`veil sessions export` and `veil sessions import`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from veil.cli import describe
from veil.cli.options import Common, Json, SessionId, grouped
from veil.cli.output import err, out, out_json, out_table, write
from veil.cli.running import run
from veil.core.errors import NotFound, SessionBusy, UsageError
from veil.core.wording import count, one_line, printable

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime
    from veil.runtime.stored.export import Export
    from veil.runtime.stored.importing import Importable, Imported


@grouped
def export(
    *,
    id: SessionId,
    format: Annotated[
        Literal["markdown", "md", "json"] | None,
        typer.Option(metavar="markdown|json", help="JSON if FILE ends in .json, else Markdown."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="A new file, in place of stdout.")
    ] = None,
    json: Json = False,
    common: Common,
) -> None:
    """Export a session as Markdown, or as JSON to import."""
    if json and format not in (None, "json"):
        raise UsageError("Give --json or --format markdown, not both.")
    record = run(common, lambda runtime: runtime.sessions.record(id))
    from veil.runtime.stored.export import as_json, as_markdown

    by_name = format is None and output is not None and output.suffix.lower() == ".json"
    wants_json = json or format == "json" or by_name
    text = as_json(record) if wants_json else printable(as_markdown(record))
    if output is None or str(output) == "-":
        write(sys.stdout, text)
        return
    _save(output, text)
    if json:
        out_json({"session_id": record.session_id, "path": str(output.absolute())})
    else:
        err(f"Wrote {count(len(record.messages), 'message')} to {output}.")


def _save(path: Path, text: str) -> None:
    """For the user's eyes only, like the database."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise UsageError(f"{path} exists already. Choose another name, or redirect stdout.") from None
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror}.") from None
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        path.unlink(missing_ok=True)
        raise UsageError(f"{path}: cannot be written: {error.strerror}.") from None


@grouped
def bring_in(
    *,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE|ID]...", help="A JSON export, - for stdin, or a listed id."),
    ] = None,
    source: Annotated[
        str | None, typer.Option("--from", metavar="NAME", help="Only claude, codex or this provider.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Import all that are listed.")] = False,
    again: Annotated[bool, typer.Option("--again", help="Import even what was imported before.")] = False,
    json: Json = False,
    common: Common,
) -> None:
    """Import an export, or sessions of Claude Code and Codex.

    With no argument, list the sessions that can be imported.
    """
    from veil.runtime.stored.importing import Importer, pick

    if names and everything:
        raise UsageError("Name what to import, or give --all, not both.")
    if not names and not everything:
        _list(
            run(
                common,
                lambda runtime: Importer(runtime.host, runtime.config, runtime.sessions).find(source),
            ),
            json,
        )
        return
    exports = {name: _read(name) for name in dict.fromkeys(names or ()) if _is_file(name)}
    ids = [name.strip() for name in names or () if name not in exports]

    async def add(runtime: "Runtime") -> list["Imported"]:
        importer = Importer(runtime.host, runtime.config, runtime.sessions, again=again)
        found = await importer.find(source) if ids or everything else []
        chosen = found if everything else [pick(found, id) for id in ids]
        imported = [await importer.add_export(export) for export in exports.values()]
        for item in chosen:
            try:
                imported.append(await importer.add(item))
            except (NotFound, SessionBusy) as error:
                if not everything:
                    raise
                err(f"Left out: {error}", "yellow")
        return imported

    _report(run(common, add), json, single=len(names or ()) == 1)


def _is_file(name: str) -> bool:
    return name == "-" or "." in name or "/" in name or os.access(name, os.F_OK)


def _read(name: str) -> "Export":
    from veil.runtime.stored.export import MAX_BYTES, read_export

    try:
        with os.fdopen(0, "rb", closefd=False) if name == "-" else Path(name).open("rb") as file:
            return read_export(file.read(MAX_BYTES + 1), "stdin" if name == "-" else name)
    except OSError as error:
        raise UsageError(f"{name}: cannot be read: {error.strerror}.") from None


def _list(found: Sequence["Importable"], json: bool) -> None:
    if json:
        out_json(found)
        return
    out_table(
        ("id", "from", "updated", "folder", "title", "imported as"),
        (
            (
                item.external_id,
                item.provider,
                describe.moment(item.updated_at),
                one_line(Path(item.cwd or "").name, 24),
                one_line(item.title, 40),
                item.imported_as,
            )
            for item in found
        ),
        empty="Claude Code and Codex have no sessions here. For an export: veil sessions import FILE",
    )
    if found:
        err("Import with: veil sessions import ID, or --all", "dim")


def _report(imported: Sequence["Imported"], json: bool, single: bool) -> None:
    if json:
        out_json(imported[0] if single else imported)
        return
    for info in imported:
        out(info.session_id)
        state = "Imported" if info.new else "Imported before, and up to date (--again makes another copy)"
        err(f"{state}: {one_line(info.title)}", "dim")
    err("Go on with: veil chat --session ID" if imported else "There is nothing to import.", "dim")
