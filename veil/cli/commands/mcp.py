"""`veil mcp`."""

from veil.cli.flags import Choices
from veil.cli.options import Common, grouped, new_app
from veil.cli.running import importing, run

app = new_app()


@app.command()
@grouped
def mcp(*, choices: Choices, common: Common) -> None:
    """Offer this folder's agents to another agent, as MCP tools on stdin and stdout. Its client starts this.

    The flags hold for every task. The caller can narrow the mode and the limits, but never widen them.
    """
    with importing():
        from veil.mcp_server.serving import serve

    run(common, lambda runtime: serve(runtime, choices.options()))
