"""`veil claude`."""

import typer

from veil.cli.native import Verbatim, run_cli
from veil.cli.options import new_app

app = new_app()


@app.command(cls=Verbatim)
def claude(context: typer.Context) -> None:
    run_cli("claude-cli", context)
