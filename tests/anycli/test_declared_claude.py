"""The real `claude`, declared in settings alone as docs/engines/cli.md shows it."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

from tests.anycli.support import COUNT, opened
from tests.support import configure
from veil.testing import Call, ScriptedModel, script

PAGE = Path(__file__).parents[2] / "docs/engines/cli.md"
CLAUDE = Path(find_spec("claude_agent_sdk").origin).parent / "_bundled/claude"


async def test_the_documented_entry():
    entry = json.loads(re.findall(r"```json\n(.*?)```", PAGE.read_text(), re.DOTALL)[-1])
    replies = ["Counting.", Call("bash", COUNT)], Call("bash", command="touch marker"), "One.", "Two."
    with ScriptedModel(script(*replies)) as model:
        env = {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": "dummy"}
        env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
        entry |= {"command": str(CLAUDE), "env": env, "model": "claude-sonnet-4-6"}
        configure(providers={"claude": entry}, permissions={"deny": ["bash(touch *)"]})
        async with opened() as session:
            tasks = [await session.run("one"), await session.run("two")]
    assert [(task.output, len(task.denied)) for task in tasks] == [("One.", 1), ("Two.", 0)], tasks
    assert (Path("counter").read_text(), Path("marker").exists()) == ("ran\n", False)
    assert all(offer.name.startswith("mcp__veil__") for offer in model.requests[0].offers.values())
    assert model.requests[-1].texts("assistant") == ["Counting.", "One."]
