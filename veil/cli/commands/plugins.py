"""`veil plugins`."""

from pathlib import Path
from typing import Annotated

import typer

from veil.cli.options import Json, new_app
from veil.cli.output import err, out, out_json, out_table

app = new_app(invoke_without_command=True)


@app.callback()
def _plugins(context: typer.Context, json: Json = False) -> None:
    if context.invoked_subcommand is None:
        list_plugins(json)


@app.command("list")
def list_plugins(json: Json = False) -> None:
    """List the engines and presets, from their manifests. No plugin is imported, and no CLI is run."""
    from veil.settings.plugins import GROUPS, installed

    plugins = [plugin for kind in GROUPS for plugin in installed(kind).values()]
    if json:
        out_json(plugins)
        return
    rows = ((p.name, p.kind, f"{p.package} {p.version}", p.description) for p in plugins)
    out_table(("name", "kind", "package", "description"), rows)
    for plugin in plugins:
        if plugin.fault:
            err(f"{plugin.name}: {plugin.fault}", "yellow")


@app.command("hash")
def hash_artifact(path: Annotated[Path, typer.Argument(metavar="PATH")], json: Json = False) -> None:
    """Print the sha256 of a program or a package tree, for runtime_artifact."""
    from veil_engines.cli.artifact import digest

    if json:
        out_json({"path": str(path.absolute()), "sha256": digest(path)})
    else:
        out(digest(path))
