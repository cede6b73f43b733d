"""`veil acp`."""

from typing import Annotated

import typer

from veil.cli.flags import TurnFlags
from veil.cli.options import Common, grouped, new_app
from veil.cli.running import importing, run

app = new_app()


@app.command()
@grouped
def acp(
    *,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="The agent of new sessions.")] = None,
    choices: TurnFlags,
    common: Common,
) -> None:
    """Be an editor's agent, by the Agent Client Protocol on stdin and stdout. The editor starts this.

    The flags are where each session starts. The editor can change its mode and its provider.
    """
    with importing():
        from veil.acp.agent import serve

    run(common, lambda runtime: serve(runtime, agent, choices.options()))
