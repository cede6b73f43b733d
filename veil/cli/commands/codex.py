"""`veil codex`."""

import typer

from veil.cli.native import Verbatim, run_cli
from veil.cli.options import new_app

app = new_app()


@app.command(cls=Verbatim)
def codex(context: typer.Context) -> None:
    run_cli("codex-cli", context)
