"""The team under examples/, on the three engines."""

import json
import re
import shutil
from pathlib import Path

from veil.app import open_runtime
from veil.testing import Call, ScriptedModel, script

EXAMPLE = Path(__file__).parents[2] / "examples" / "team"


def pass_the_fault_on(seen):
    coder = re.search(r"session_id (\w+)", seen.results[0])[1]
    return Call("agent_message", session_id=coder, message=seen.results[1].splitlines()[0])


async def test_a_claude_planner_has_a_codex_coder_and_an_api_reviewer(project):
    shutil.copytree(EXAMPLE, project, dirs_exist_ok=True)
    scripts = {
        "claude-cli": script(
            Call("agent_spawn", agent="coder", prompt="Write greet.py"),
            Call("agent_spawn", agent="reviewer", prompt="Check greet.py"),
            pass_the_fault_on,
            lambda seen: seen.results[-1].splitlines()[0],
        ),
        "codex-cli": script(
            Call("write_file", path="greet.py", content="helo\n"),
            "Wrote greet.py",
            Call("edit_file", path="greet.py", old_string="helo", new_string="hello"),
            Call("bash", command="python3 -m unittest -h"),
            "Fixed the typo",
        ),
        "openai": script(Call("read_file", path="greet.py"), "greet.py:1: a typo"),
    }
    with ScriptedModel(lambda seen: scripts[seen.engine](seen)) as model:
        engines = {"claude": "claude-cli", "codex": "codex-cli", "api": "openai"}
        providers = {name: model.provider(engine) for name, engine in engines.items()}
        Path(".veil/settings.local.json").write_text(json.dumps({"providers": providers}))
        async with open_runtime(trust=True) as runtime, runtime.session(agent="planner") as session:
            task = await session.run("Write greet.py")
            tree = await runtime.sessions.tree(session.id)
    assert (task.output, Path("greet.py").read_text()) == ("Fixed the typo", "hello\n")
    assert [(b.session.agent, b.session.provider, b.spend.steps) for b in (tree, *tree.children)] == [
        ("planner", "claude", 4),
        ("coder", "codex", 5),
        ("reviewer", "api", 2),
    ]
    assert not task.subagent_denied and any("usage: python3 -m unittest" in seen for seen in model.requests)
    reviews = [seen for seen in model.requests if seen.engine == "openai"]
    assert "helo" in reviews[-1].results[0]
    assert "write_file" not in reviews[0].tools
