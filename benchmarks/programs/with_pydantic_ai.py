"""Runs tasks, all at once, with pydantic-ai. They stream, and save nothing."""

# mypy: disable-error-code="import-not-found"

import asyncio
import sys
from collections.abc import AsyncIterable
from pathlib import Path

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


async def read_file(path: str) -> str:
    """Read a text file."""
    return Path(path).read_text()


async def watch(context: object, events: AsyncIterable[object]) -> None:
    async for _ in events:
        pass


async def main(url: str, prompt: str, tasks: str) -> None:
    model = OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=url, api_key="dummy"))
    agent = Agent(model, tools=[read_file])

    async def task() -> None:
        limits = UsageLimits(request_limit=None)
        print((await agent.run(prompt, usage_limits=limits, event_stream_handler=watch)).output)

    await asyncio.gather(*(task() for _ in range(int(tasks))))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
