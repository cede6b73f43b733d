"""How long the commands take to start."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import clients, model, terminal
from benchmarks.clients import Client
from benchmarks.figures import Row, Setup, medians
from benchmarks.model import Script
from benchmarks.room import VEIL, Invalid, Room, open_room


def start(setup: Setup) -> Iterator[Row]:
    """A cold task with one answer, `veil --help`, and the first prompt of `veil chat`."""
    peers = clients.pi(setup.peers), clients.openai_agents(setup.peers), clients.pydantic_ai(setup.peers)
    runs: dict[str, Callable[[Room], float]] = {c.name: partial(_answer, c) for c in (clients.veil(), *peers)}
    runs |= {"help": _help, "chat": first_prompt}
    with ExitStack() as stack:
        contenders = {name: partial(run, stack.enter_context(open_room())) for name, run in runs.items()}
        medians(contenders, 1)  # makes the database, the bytecode and Node's compile cache
        took = medians(contenders, 3 * setup.rounds)
    for peer in peers:
        target = 1.5 if peer.name == "pi" else None
        yield Row("Cold `veil task`, one answer", "s", took["Veil"], peer.name, took[peer.name], target)
    yield Row("`veil --help`", "s", took["help"], "pi's cold task", took["pi"], 0.3)
    yield Row("First prompt of `veil chat`", "s", took["chat"], "pi's cold task", took["pi"], 1)


def inherited(setup: Setup) -> Iterator[Row]:
    """A cold task for a user with 200 skills and 50 agents in Claude Code's folder, and for one with none."""
    with open_room() as full, open_room() as empty:
        _furnish(full.home / ".claude")
        listed = full.run([VEIL, "agents"]).output
        if "agent-49" not in listed:
            raise Invalid("`veil agents` did not list the inherited agents.")
        contenders = {
            name: partial(_answer, clients.veil(), room) for name, room in (("full", full), ("empty", empty))
        }
        medians(contenders, 1)
        took = medians(contenders, 3 * setup.rounds)
    yield Row("Cold task with 200 skills and 50 agents", "s", took["full"], "with none", took["empty"], 1.1)


def _furnish(folder: Path) -> None:
    """Of the size that published ones have. Every fourth needs the YAML parser."""
    names = [f"skills/skill-{n}/SKILL.md" for n in range(200)] + [f"agents/agent-{n}.md" for n in range(50)]
    for number, name in enumerate(names):
        description = f"Does job {number}. " + "Use it when the work calls for just that. " * 6
        tools = "\n  - Read\n  - Grep" if number % 4 == 0 else " Read, Grep"
        key = "tools" if name.startswith("agents") else "allowed-tools"
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        body = "1. Take the next step with care.\n" * 250
        (folder / name).write_text(f"---\ndescription: {description}\n{key}:{tools}\n---\n{body}")


def _answer(client: Client, room: Room) -> float:
    return client.work(room, Script(0)).seconds


def _help(room: Room) -> float:
    cost = room.run([VEIL, "--help"])
    if "sessions" not in cost.output:
        raise Invalid("`veil --help` listed no commands.")
    return cost.seconds


def first_prompt(room: Room) -> float:
    """Seconds until the prompt is drawn. It counts only if a line that is typed right then is answered."""
    with model.serving(Script(0)) as script:
        clients.configure_veil(room, script.url)
        began = time.perf_counter()
        with terminal.open_chat(room) as chat:
            chat.read_until(terminal.PROMPT)
            seconds = time.perf_counter() - began
            chat.type(f"{clients.PROMPT}\r")
            chat.read_until(script.answer[-1])
    return seconds
