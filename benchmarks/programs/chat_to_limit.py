"""Two turns of a chat, with a person's pause between them."""

import sys

import anyio

from veil.app import open_runtime

PAUSE_SECONDS = 3


async def main(prompt: str) -> None:
    async with open_runtime() as runtime, runtime.session(mode="chat") as session:
        await session.run("Hello.")
        await anyio.sleep(PAUSE_SECONDS)
        print((await session.run(prompt)).output)


if __name__ == "__main__":
    anyio.run(main, sys.argv[1])
