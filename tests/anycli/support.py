from contextlib import asynccontextmanager

from veil.app import open_runtime
from veil.core.messages import Image
from veil.core.tasks import TurnOptions

PIXEL = Image(
    "image/png",
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg==",
)
COUNT = {"command": "echo ran >> counter; echo counted"}


@asynccontextmanager
async def opened(id=None, **more):
    async with open_runtime() as runtime, runtime.session(id, **more) as session:
        yield session


async def ask(prompt="hi", images=(), **options):
    async with opened() as session:
        return await session.run(prompt, TurnOptions(**options), images=images)


def failure(task):
    assert task.status == "failed", task
    return task.attempts[0].error


def call(name, arguments):
    return ("rpc", "tools/call", {"name": name, "arguments": arguments})
