"""`veil chat`."""

from typing import Annotated

import typer

from veil.cli.flags import SessionFlags, TurnFlags
from veil.cli.options import Common, grouped, new_app
from veil.cli.running import importing

app = new_app()


@app.command()
@grouped
def chat(
    *,
    prompt: Annotated[str | None, typer.Argument(help="The first message.")] = None,
    conversation: SessionFlags,
    choices: TurnFlags,
    common: Common,
) -> None:
    """Talk with an agent. /help lists what else you can type."""
    with importing():
        from veil.cli.chat.start import start

    raise typer.Exit(start(common, conversation, choices.options(), prompt))
