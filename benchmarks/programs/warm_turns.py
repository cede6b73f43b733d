"""Holds one conversation through Veil and one with the bare CLI, turn about, and prints what each turn took.

The bare side streams, and has the CLI's own tools cut down to those that Veil keeps. It gets neither
Veil's prompt nor Veil's tools, so their cost counts against Veil.
"""

import asyncio
import json
import os
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient, ResultMessage

from veil.app import open_runtime
from veil.settings.providers import ClaudeProvider, CodexProvider
from veil_engines.codex import binary

Ask = Callable[[str], Awaitable[object]]


@asynccontextmanager
async def bare_claude(provider: ClaudeProvider) -> AsyncIterator[Ask]:
    options = ClaudeAgentOptions(
        model=provider.model,
        system_prompt={"type": "preset", "preset": "claude_code"},
        tools=["Read", "Write", "Edit", "Glob", "Grep", "WebSearch", "WebFetch"],
        setting_sources=[],
        include_partial_messages=True,
        env=provider.env | {"ANTHROPIC_BASE_URL": provider.base_url or "", "ANTHROPIC_API_KEY": "dummy"},
    )
    async with ClaudeSDKClient(options) as client:

        async def ask(prompt: str) -> object:
            await client.query(prompt)
            return [m.result async for m in client.receive_response() if isinstance(m, ResultMessage)][-1]

        yield ask


@asynccontextmanager
async def bare_codex(provider: CodexProvider) -> AsyncIterator[Ask]:
    home = Path.home() / "bare-codex"
    home.mkdir()
    unused = "shell_tool", "shell_snapshot", "multi_agent", "apps", "plugins", "remote_plugin", "memories"
    config = {f"features.{name}": False for name in unused} | {
        "analytics.enabled": False,
        "check_for_update_on_startup": False,
        "model": provider.model,
        "model_provider": "scripted",
        "model_providers.scripted.name": "scripted",
        "model_providers.scripted.base_url": provider.base_url,
    }
    process = await asyncio.create_subprocess_exec(
        binary.find(),
        "app-server",
        *(f"--config={key}={json.dumps(value)}" for key, value in config.items()),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | {"CODEX_HOME": str(home)},
    )

    async def request(method: str, until: str | None = None, **params: Any) -> list[Any]:
        """What Codex says, up to the answer or else up to the notification `until`."""
        assert process.stdin and process.stdout
        process.stdin.write(json.dumps({"id": method, "method": method, "params": params}).encode() + b"\n")
        said = [json.loads(await process.stdout.readline())]
        while said[-1].get("method") != until:
            said.append(json.loads(await process.stdout.readline()))
        return said

    async def ask(prompt: str) -> object:
        text = [{"type": "text", "text": prompt}]
        said = await request("turn/start", "turn/completed", threadId=thread["id"], input=text)
        return "".join(m["params"]["delta"] for m in said if m.get("method") == "item/agentMessage/delta")

    try:
        await request("initialize", clientInfo={"name": "bare", "version": "1"})
        thread = (await request("thread/start"))[-1]["result"]["thread"]
        yield ask
    finally:
        process.kill()
        await process.wait()


async def main(turns: str) -> None:
    async with open_runtime() as runtime, runtime.session(mode="chat") as session:

        async def through_veil(prompt: str) -> object:
            return (await session.run(prompt)).output

        provider: Any = runtime.config.provider("cli")
        async with (bare_claude if provider.type == "claude-cli" else bare_codex)(provider) as bare:
            taken: dict[str, list[tuple[object, float]]] = {"veil": [], "bare": []}
            for number in range(int(turns)):
                for side, ask in ("veil", through_veil), ("bare", bare):
                    await asyncio.sleep(0.05)  # a CLI is busy for a moment after it has answered
                    began = time.perf_counter()
                    taken[side].append((await ask(f"Question {number}."), time.perf_counter() - began))
    print(json.dumps(taken))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
