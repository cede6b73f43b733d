"""One turn in a stored session of about N tokens. Prints its seconds and the memory that it added."""

import json
import sys
import threading
import time
from pathlib import Path

import anyio
import psutil

from veil.app import open_runtime
from veil.core.messages import Message, Text, ToolCall, ToolResult, user_message
from veil.core.sessions import SessionInfo


async def store(tokens: int) -> str:
    """Steps of 1,000 tokens, half of them the model's words and half a command's output."""
    messages = [user_message("Work.")]
    for step in range(tokens // 1000):
        call = ToolCall(f"call_{step}", "bash", {"command": f"echo step-{step}"})
        messages.append(Message("assistant", (Text("word " * 395), call), "earlier"))
        messages.append(Message("tool", (ToolResult(call.id, "line\n" * 395),)))
    async with open_runtime() as runtime:
        return (
            await runtime.sessions.add(SessionInfo(session_id="", cwd=str(Path.cwd())), messages)
        ).session_id


async def hand_over(session_id: str) -> dict[str, object]:
    async with open_runtime() as runtime:
        async with runtime.session() as session:
            await session.run("Warm up.")  # so that no import is measured
        process, done = psutil.Process(), threading.Event()
        sizes = [process.memory_info().rss]

        def watch() -> None:
            while not done.wait(0.005):
                sizes.append(process.memory_info().rss)

        threading.Thread(target=watch, daemon=True).start()
        began = time.perf_counter()
        async with runtime.session(session_id) as session:
            task = await session.run("Go on.")
        done.set()
    return {"output": task.output, "seconds": time.perf_counter() - began, "bytes": max(sizes) - sizes[0]}


print(
    json.dumps(
        anyio.run(store, int(sys.argv[2])) if sys.argv[1] == "store" else anyio.run(hand_over, sys.argv[2])
    )
)
