"""Runs tasks, all at once, with openai-agents. They stream, and save to its `SQLiteSession`."""

import asyncio
import sys
import uuid
from pathlib import Path

import agents  # type: ignore[import-not-found]
from openai import AsyncOpenAI


async def read_file(path: str) -> str:
    """Read a text file."""
    return Path(path).read_text()


async def main(url: str, prompt: str, tasks: str) -> None:
    agents.set_tracing_disabled(True)
    model = agents.OpenAIChatCompletionsModel("scripted", AsyncOpenAI(base_url=url, api_key="dummy"))
    agent = agents.Agent(name="reader", model=model, tools=[agents.function_tool(read_file)])

    async def task() -> None:
        session = agents.SQLiteSession(uuid.uuid4().hex, Path.home() / "sessions.db")
        result = agents.Runner.run_streamed(agent, prompt, session=session, max_turns=10**6)
        async for _ in result.stream_events():
            pass
        print(result.final_output)

    await asyncio.gather(*(task() for _ in range(int(tasks))))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
