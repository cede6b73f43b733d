"""Runs one prompt twice, each time in a new session and with no provider cooling down."""

import sys

import anyio

from veil.app import open_runtime


async def main(prompt: str) -> None:
    async with open_runtime() as runtime:
        for _ in range(2):
            await runtime.clear_cooldowns()
            async with runtime.session() as session:
                print((await session.run(prompt)).output)


if __name__ == "__main__":
    anyio.run(main, sys.argv[1])
