"""Short forms for the runtime's tests."""

from pathlib import Path

import anyio

from veil.app import open_runtime
from veil.core.tasks import TurnOptions
from veil.testing import Call

COUNT = Call("bash", command="echo ran >> counter; echo counted")


def counter():
    return Path("counter").read_text().count("ran") if Path("counter").exists() else 0


async def run(prompt="go", session_id=None, images=(), **options):
    """One turn in a runtime of its own, as another process would have. Returns the task and all messages."""
    async with open_runtime() as runtime, runtime.session(session_id) as session:
        return await session.run(prompt, TurnOptions(**options), images=images), session.messages


def kinds(task):
    return [(attempt.provider, attempt.error and attempt.error.kind) for attempt in task.attempts]


def notices(messages):
    return [message.parts[0].text for message in messages if message.role == "note"]


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.01)
