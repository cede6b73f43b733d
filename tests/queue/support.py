"""Agents, repositories and waiting, for the tests of queued work."""

import json
import subprocess
from pathlib import Path

import anyio


def define(name, **options):
    """One of the user's agents."""
    folder = Path.home() / ".veil" / "agents" / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "agent.json").write_text(json.dumps(options))


def git(*args, cwd="."):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(
        ["git", *identity, *args], cwd=cwd, check=True, capture_output=True, text=True
    ).stdout


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


async def until(condition):
    """Poll an async function until its value is true. The bound only keeps a failure from hanging."""
    with anyio.fail_after(60):
        while not (value := await condition()):
            await anyio.sleep(0.02)
    return value


async def arrives(event):
    with anyio.fail_after(60):
        while not event.is_set():
            await anyio.sleep(0.01)
