"""Sessions that the user had in Claude Code itself."""

import subprocess
import sys

import pytest

from veil.core.engine import SessionSource, Site
from veil.core.errors import NotFound
from veil.settings.providers import ClaudeProvider
from veil.testing import Call, script
from veil_engines import child
from veil_engines.claude import launch
from veil_engines.claude.engine import ClaudeEngine


async def test_a_session_of_the_real_cli_is_read_under_veils_names(model, children, project):
    (project / "a.txt").write_text("alpha\n")
    calls = [Call("Read", path="a.txt"), Call("Bash", command="echo beta", description="Say it")]
    model.reply = script(["Looking.", *calls], "Both.")
    provider = ClaudeProvider(**model.provider("claude-cli"))
    env = child.environment({"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": "dummy", **provider.env})
    argv = [
        launch.binary(provider),
        "-p",
        "What is here?",
        "--permission-mode=default",
        "--allowedTools=Bash",
    ]
    subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=True)

    engine = ClaudeEngine(provider, Site("claude", project, children))
    assert isinstance(engine, SessionSource)
    (found,) = await engine.list_sessions()
    assert (found.title, found.cwd) == ("What is here?", str(project))
    prompt, reply, *results, answer = await engine.read_session(found.external_id)
    assert (prompt.text, reply.text, answer.text) == ("What is here?", "Looking.", "Both.")
    assert [(call.name, call.arguments) for call in reply.calls] == [
        ("read_file", {"path": "a.txt"}),
        ("bash", {"command": "echo beta"}),
    ]
    texts = {message.results[0].call_id: message.results[0].text for message in results}
    assert [texts[call.id] for call in reply.calls] == ["1\talpha\n2\t", "beta"]
    with pytest.raises(NotFound):
        await engine.read_session("../nothing")


def test_importing_the_engine_leaves_the_sdk_for_later():
    code = "import sys, veil_engines.claude.engine; print({'claude_agent_sdk', 'mcp'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
