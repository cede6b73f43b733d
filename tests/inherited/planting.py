"""Writing a user's set-up for Claude Code and Codex, and running the bare programs on it."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from veil.gate.policy import Policy
from veil.settings import programs
from veil.settings.loading import load
from veil.tools.builtin import TOOLS
from veil.tools.processes import Processes
from veil.tools.shell import shell_tools

SPECS = {tool.spec.name: tool.spec for tool in (*TOOLS, *shell_tools(Processes()))}
PLUGIN = "~/.claude/plugins/cache/market/kit/1.0.0"


def plant(files):
    """`{path: text, bytes or a JSON value}`, in the working folder or under `~`."""
    for name, content in files.items():
        path = Path(name).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())


def document(body="Body.", **fields):
    lines = (f"{key.replace('_', '-')}: {value}\n" for key, value in fields.items())
    return f"---\n{''.join(lines)}---\n{body}\n"


def hook(event, command, matcher="", **more):
    return {event: [{"matcher": matcher, "hooks": [{"type": "command", "command": command, **more}]}]}


def server(mark):
    return {
        "command": sys.executable,
        "args": ["-S", str(Path(__file__).with_name("marker_server.py")), mark],
    }


def plugin(files):
    """The files of the installed plugin `kit`. Settings must still enable `kit@market`."""
    copy = {"scope": "user", "installPath": str(Path(PLUGIN).expanduser()), "version": "1.0.0"}
    manifest = {"name": "kit", "version": "1.0.0"}
    market = Path("~/.claude/plugins/marketplaces/market").expanduser()
    return {
        "~/.claude/plugins/installed_plugins.json": {"version": 2, "plugins": {"kit@market": [copy]}},
        "~/.claude/plugins/known_marketplaces.json": {
            "market": {
                "source": {"source": "github", "repo": "example/market"},
                "installLocation": str(market),
                "lastUpdated": "2026-01-01T00:00:00.000Z",
            }
        },
        f"{market}/.claude-plugin/marketplace.json": {
            "name": "market",
            "owner": {"name": "example"},
            "plugins": [{"name": "kit", "source": "./kit"}],
        },
        f"{PLUGIN}/.claude-plugin/plugin.json": manifest,
        **{f"{PLUGIN}/{name}": content for name, content in files.items()},
    }


def bare(*command, **env):
    done = subprocess.run(
        command, env=os.environ | env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr


def bare_claude(model, prompt):
    bare(
        *(programs.claude(), "-p", prompt),
        ANTHROPIC_BASE_URL=model.url,
        ANTHROPIC_API_KEY="dummy",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        ENABLE_TOOL_SEARCH="false",
    )


def judge(tool, /, *, mode=None, agent=None, trust=False, attended=True, **arguments):
    """What the policy of a chat says of a call."""
    config = replace(load(Path(), trust=trust), attended=attended)
    chosen = config.agent(agent, "chat")
    policy = Policy.of(config, chosen, mode or chosen.permission_mode or chosen.permissions.mode or "default")
    return policy.judge(SPECS[tool], arguments).action
