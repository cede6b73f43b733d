"""`veil agents`."""

from typing import Annotated, Any

import typer

from veil.cli.options import Common, Json, grouped, new_app
from veil.cli.output import err, out, out_json, out_table
from veil.cli.running import working_folder
from veil.core.tasks import AgentMode, TurnOptions
from veil.core.wording import one_line
from veil.runtime import routing
from veil.runtime.conversation import prompt
from veil.settings.agent import Agent
from veil.settings.loading import Configuration, load

app = new_app(invoke_without_command=True)


@app.callback()
@grouped
def _agents(*, context: typer.Context, json: Json = False, common: Common) -> None:
    if context.invoked_subcommand is None:
        _list(common, json)


@app.command("list")
@grouped
def list_agents(*, json: Json = False, common: Common) -> None:
    """List the agents: the built-in one, the user's and the project's."""
    _list(common, json)


def _list(common: Common, json: bool) -> None:
    config = _load(common)
    agents = [_facts(config, config.agent(name, warn=_warn)) for name in config.agent_names()]
    if json:
        out_json(agents)
        return
    out_table(
        ("agent", "providers", "tools", "description"),
        (
            (
                agent["name"],
                ", ".join(agent["providers"]) or "(those found)",
                "all" if agent["tools"] is None else one_line(", ".join(agent["tools"]), 40) or "none",
                agent["description"],
            )
            for agent in agents
        ),
    )


@app.command()
@grouped
def show(
    *,
    name: Annotated[str, typer.Argument(metavar="[NAME]")] = "default",
    mode: Annotated[AgentMode, typer.Option("--mode", help="What it is run as.")] = "task",
    json: Json = False,
    common: Common,
) -> None:
    """Print the system prompt that Veil assembles for an agent."""
    config = _load(common)
    agent = config.agent(name, mode, _warn)
    chain = _chain(config, agent)
    first = routing.resolve(config, chain[0].partition("/")[0]) if chain else None
    permission_mode = routing.permission_mode(agent, TurnOptions(), first)
    memory = prompt.read_memory(config, agent)
    text = prompt.assemble(config, agent, permission_mode=permission_mode, memory=memory)
    if json:
        out_json(_facts(config, agent) | {"mode": mode, "permission_mode": permission_mode, "prompt": text})
    else:
        out(text)


def _load(common: Common) -> Configuration:
    config = load(working_folder(), settings_file=common.settings, trust=common.trust)
    for warning in config.warnings:
        _warn(warning)
    if config.withheld:
        _warn(f"These apply only after `veil trust`: {'; '.join(config.withheld)}.")
    return config


def _warn(line: str) -> None:
    err(line, "yellow")


def _chain(config: Configuration, agent: Agent) -> list[str]:
    return routing.configured(config.settings, agent.name) if config.settings.providers else []


def _facts(config: Configuration, agent: Agent) -> dict[str, Any]:
    return {
        "name": agent.name,
        "description": agent.description,
        "providers": _chain(config, agent),
        "model": agent.model,
        "effort": agent.effort,
        "tools": agent.tools,
    }
