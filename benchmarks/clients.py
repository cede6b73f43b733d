"""How each contender is set up and started on the scripted work."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import model
from benchmarks.model import Script
from benchmarks.peers import Peers
from benchmarks.room import PROGRAMS, VEIL, Cost, Invalid, Room

PROMPT = "Read the files."

Command = Sequence[str | Path]


@dataclass(frozen=True, slots=True)
class Client:
    name: str
    prepare: Callable[[Room, str, int], Command]
    """Given the model's address and the number of tasks, writes the settings and returns the command."""
    tool: str = "read_file"

    def work(
        self, room: Room, script: Script, tasks: int = 1, started: Callable[[int], None] = lambda pid: None
    ) -> Cost:
        """Raises `Invalid` unless each task sent every file to the model, and printed the answer."""
        script.tool = self.tool
        with model.serving(script):
            cost = room.run(self.prepare(room, script.url, tasks), started)
        printed = cost.output.count("".join(script.answer))
        if script.endings != [True] * tasks or printed != tasks:
            whole = f"{sum(script.endings)} of {len(script.endings)} conversations held every file"
            raise Invalid(
                f"{self.name} did not do its {tasks} tasks: {whole}, {printed} answers were printed."
            )
        return cost


def configure_veil(room: Room, url: str, api: str = "chat") -> None:
    room.configure(
        scripted={"type": "openai", "base_url": url, "api_key": "dummy", "model": model.NAME, "api": api}
    )


def veil(concurrency: int | None = None, api: str = "chat") -> Client:
    """With a `concurrency`, the tasks are a batch."""

    def prepare(room: Room, url: str, tasks: int) -> Command:
        configure_veil(room, url, api)
        if concurrency is None:
            return [VEIL, "task", PROMPT]
        items = room.home / f"{tasks}-items.jsonl"  # a file that has run before would be resumed
        items.write_text("".join(json.dumps({"prompt": f"{PROMPT} ({n})"}) + "\n" for n in range(tasks)))
        return [VEIL, "task", "--batch", items, "--concurrency", str(concurrency)]

    return Client("Veil", prepare)


def pi(peers: Peers, api: str = "chat") -> Client:
    command, form = peers.pi, "openai-completions" if api == "chat" else "openai-responses"

    def prepare(room: Room, url: str, tasks: int) -> Command:
        listed = {"id": model.NAME, "contextWindow": 10**8}  # so that it never compacts
        provider = {"baseUrl": url, "api": form, "apiKey": "dummy", "models": [listed]}
        room.write(".pi/agent/models.json", {"providers": {"scripted": provider}})
        room.environment.update(PI_OFFLINE="1", PI_SKIP_VERSION_CHECK="1")
        return [*command, "--provider", "scripted", "--model", model.NAME, "--print", PROMPT]

    return Client("pi", prepare, tool="read")


def openai_agents(peers: Peers) -> Client:
    return _program("openai-agents", peers.python, "with_openai_agents.py")


def pydantic_ai(peers: Peers) -> Client:
    return _program("pydantic-ai", peers.python, "with_pydantic_ai.py")


def _program(name: str, python: Path, file: str) -> Client:
    return Client(name, lambda room, url, tasks: [python, PROGRAMS / file, url, PROMPT, str(tasks)])
