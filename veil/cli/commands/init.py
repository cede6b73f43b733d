"""`veil init`."""

import sys
from typing import Annotated

import typer

from veil.cli.commands.trust import print_enabled, wanted
from veil.cli.options import Common, Json, grouped, new_app
from veil.cli.output import err, out, out_json
from veil.settings import saving, starter, trust
from veil.tools import sandbox as sandboxing

app = new_app()


@app.command()
@grouped
def init(
    *,
    sandbox: Annotated[
        bool | None,
        typer.Option(
            "--sandbox/--no-sandbox", help="Run commands unasked, in a sandbox.", show_default=False
        ),
    ] = None,
    json: Json = False,
    common: Common,
) -> None:
    """Write a starter .veil folder, and trust the project. No file is overwritten."""
    config, enabled = wanted(common)
    if sandbox:
        sandboxing.require()
    on_offer = (
        sandbox is None
        and not json
        and "mode" not in config.settings.sandbox.model_fields_set
        and sandboxing.available()
    )
    if on_offer and sys.stdin.isatty() and sys.stdout.isatty():
        sandbox, on_offer = typer.confirm(f"{sandboxing.OFFER} Turn it on?"), False
    written = starter.write(config.project, config)
    if sandbox:
        written.append(saving.set_sandbox(config, on=True))
    trust.grant(config.home, config.project)
    if json:
        paths = [str(path) for path in written]
        out_json({"root": str(config.project), "trusted": True, "enabled": enabled, "written": paths})
        return
    for path in written:
        out(f"Wrote {path.relative_to(config.project)}")
    out(f"{config.project} is {'set up' if written else 'set up already,'} and trusted.")
    print_enabled(enabled)
    if on_offer:
        err(f"{sandboxing.OFFER} `veil init --sandbox` turns it on.", "dim")
    err("Next: `veil doctor` checks your providers, and `veil chat` starts a session.", "dim")
