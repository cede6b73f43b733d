"""The real Claude Code and Codex as clients of `veil mcp`. Both show their model only structured content."""

import json
import os
import subprocess

import pytest

from tests.support import VEIL
from veil.settings import programs
from veil.testing import Call, ScriptedModel, script


def claude(url):
    server = json.dumps({"mcpServers": {"veil": {"command": VEIL[0], "args": [*VEIL[1:], "mcp"]}}})
    flags = [f"--mcp-config={server}", "--allowedTools=mcp__veil"]
    env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "dummy", "ENABLE_TOOL_SEARCH": "false"}
    return [programs.claude(), *flags, "-p", "Go."], env | {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}


def codex(url):
    settings = [
        f'model_providers.mock={{name="mock",base_url="{url}/v1",env_key="MOCK_KEY"}}',
        *("model_provider=mock", "features.plugins=false", "analytics.enabled=false"),
        "check_for_update_on_startup=false",
        f"mcp_servers.veil.command={json.dumps(VEIL[0])}",
        f"mcp_servers.veil.args={json.dumps([*VEIL[1:], 'mcp'])}",
        *("mcp_servers.veil.required=true", "mcp_servers.veil.startup_timeout_sec=60"),
        'mcp_servers.veil.default_tools_approval_mode="approve"',
    ]
    flags = ["--model=scripted", "--skip-git-repo-check", *(f"--config={each}" for each in settings)]
    return [programs.codex(), "exec", *flags, "Go."], {"MOCK_KEY": "dummy"}


@pytest.mark.parametrize("client", [claude, codex])
def test_the_callers_model_is_told_what_to_do_next(chain, client):
    chain([Call("ask_user", question="How many?")])

    def start(seen):
        return Call(next(name for name in seen.tools if name.endswith("start_task")), prompt="Count")

    with ScriptedModel(script(start, "Done.")) as caller:
        command, env = client(caller.url)
        done = subprocess.run(command, env=os.environ | env, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert "Call answer_question" in caller.requests[-1].results[-1]
