"""`veil mcp`: Veil as a server, and the listing of and logins to the servers that its agents use."""

import sys
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from veil.cli.flags import TurnFlags
from veil.cli.options import Common, Json, grouped, new_app
from veil.cli.output import err, out, out_json, out_table
from veil.cli.running import importing, run
from veil.core.errors import NotFound, UsageError, VeilError
from veil.core.wording import count

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime
    from veil.settings.loading import Configuration
    from veil.tools.mcp.oauth import McpLogin

app = new_app(invoke_without_command=True)

Name = Annotated[str, typer.Argument(metavar="NAME")]
AgentName = Annotated[
    str | None, typer.Option("--agent", metavar="NAME", help="Look at this agent's servers too.")
]


@app.callback()
@grouped
def mcp(*, context: typer.Context, choices: TurnFlags, common: Common) -> None:
    """Offer this folder's agents to another agent, as MCP tools on stdin and stdout. Its client starts this.

    The flags hold for every task. The caller can narrow the mode and the limits, but never widen them.
    The commands are about the MCP servers that Veil's own agents use.
    """
    if context.invoked_subcommand is not None:
        return
    with importing():
        from veil.mcp_server.serving import serve

    run(common, lambda runtime: serve(runtime, choices.options()))


@app.command("list")
@grouped
def list_servers(*, agent: AgentName = None, json: Json = False, common: Common) -> None:
    """Start or connect to each MCP server, and show what it offers."""
    servers = run(common, lambda runtime: _list(runtime, agent))
    if json:
        out_json(servers)
        return
    out_table(
        ("server", "state", ">tools", ">prompts", "login"),
        (
            (each["name"], each["state"], len(each["tools"]), len(each["prompts"]), each["login"] or "-")
            for each in servers
        ),
        "There are no MCP servers. They go under `mcp_servers` in the settings.",
    )


@app.command()
@grouped
def login(
    *,
    name: Name,
    scope: Annotated[
        list[str] | None, typer.Option("--scope", metavar="SCOPE", help="Also ask for this scope.")
    ] = None,
    no_browser: Annotated[
        bool, typer.Option("--no-browser", help="Use another machine's browser, and paste where it ends up.")
    ] = False,
    agent: AgentName = None,
    common: Common,
) -> None:
    """Log in to an MCP server with OAuth."""
    run(common, lambda runtime: _log_in(runtime, agent, name, scope or [], no_browser))


@app.command()
@grouped
def logout(*, name: Name, agent: AgentName = None, common: Common) -> None:
    """Revoke and delete the tokens for an MCP server."""
    run(common, lambda runtime: _log_out(runtime, agent, name))


def _warn(text: str) -> None:
    err(text, "yellow")


def _login(config: "Configuration", agent: str | None, name: str) -> "McpLogin":
    from veil.settings.mistakes import suggest
    from veil.tools.mcp.oauth import McpLogin

    servers = config.agent(agent).mcp_servers
    if name not in servers:
        hint = suggest(name, servers) if servers else "Add it under `mcp_servers` in the settings."
        raise NotFound(f"There is no MCP server {name!r}. {hint}")
    return McpLogin(name, config.expand(servers[name], f"mcp_servers.{name}"), config.home)


async def _list(runtime: "Runtime", agent: str | None) -> list[dict[str, Any]]:
    from veil.tools.toolbox import open_servers

    config = runtime.config
    async with open_servers(config, config.agent(agent).mcp_servers, runtime.host.children, _warn) as box:
        servers: list[dict[str, Any]] = [asdict(server) | {"login": None} for server in box.servers()]
    for server in servers:
        with suppress(VeilError):  # it takes no login, or has been reported as failed
            server["login"] = await _login(config, agent, server["name"]).state()
    return servers


async def _log_in(runtime: "Runtime", agent: str | None, name: str, scopes: list[str], paste: bool) -> None:
    from veil.tools.toolbox import open_servers

    config = runtime.config
    account = _login(config, agent, name)
    only = {name: config.agent(agent).mcp_servers[name].model_copy(update={"enabled": True})}
    async with open_servers(config, only, runtime.host.children, lambda _: None) as box:
        # The server's refusal says where to log in, and for which scopes.
        await account.log_in(box.connection(name).challenge, scopes, _pasted if paste else None)
        await box.reconnect(name)
        (server,) = box.servers()
    if server.error:
        raise VeilError(f"The login worked, but {name} is not available: {server.error}")
    out(f"Logged in to {name}. It has {count(len(server.tools), 'tool')}.")


async def _pasted(url: str) -> str:
    import anyio

    err(f"Open this address in any browser:\n\n{url}\n")
    err("It ends on a page that cannot be loaded. Paste that page's address here:")
    if pasted := (await anyio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)).strip():
        return pasted
    raise UsageError("No address was pasted, so nothing has changed.")


async def _log_out(runtime: "Runtime", agent: str | None, name: str) -> None:
    account = _login(runtime.config, agent, name)
    if await account.state() == "not_authorized":
        out(f"You are not logged in to {name}.")
    elif await account.log_out():
        out(f"Logged out of {name}.")
    else:
        out(f"Deleted the tokens for {name}. It did not revoke them, so they are valid until they expire.")
