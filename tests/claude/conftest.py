"""A scripted model, and sessions that reach it through the real Claude Code binary."""

import sys
from contextlib import asynccontextmanager

import pytest

from tests.support import configure
from veil.app import open_runtime
from veil.testing import ScriptedModel, script


@pytest.fixture
def model():
    with ScriptedModel(script()) as model:
        yield model
    assert not model.flaws


@pytest.fixture
def chat(model):
    """`async with chat() as session`, on the provider "claude". The provider "other" is on `openai`."""

    @asynccontextmanager
    async def chat(id=None, *, mode="bypassPermissions", claude=None, fallback=(), tools=(), **settings):
        providers = {
            "claude": model.provider("claude-cli", **claude or {}),
            "other": model.provider("openai"),
        }
        configure(mode, providers=providers, routing={"default": "claude", "fallback": fallback}, **settings)
        async with open_runtime(tools=tools) as runtime, runtime.session(id=id, mode="chat") as session:
            yield session

    return chat


@pytest.fixture
def login(home, model):
    """Provider settings that use a made-up subscription login, saved where the CLI keeps one."""
    (home / ".claude").mkdir()
    (home / ".claude" / ".credentials.json").write_text(
        '{"claudeAiOauth": {"accessToken": "dummy-login", "refreshToken": "dummy-refresh", '
        '"expiresAt": 9999999999999, "scopes": ["user:inference"], "subscriptionType": "max"}}'
    )
    # Whatever else a login makes the CLI ask for ends at the scripted server too.
    return {"api_key": None, "env": {"HTTPS_PROXY": model.url, "NO_PROXY": "127.0.0.1"}}


@pytest.fixture
def impostor(tmp_path):
    """Makes a program that shakes hands as the CLI does, reads a prompt and then runs some Python."""

    def make(code):
        path = tmp_path / "impostor"
        path.write_text(
            f"#!{sys.executable} -S\n"
            "import json, sys\n"
            "def say(**frame): print(json.dumps(frame), flush=True)\n"
            "hello = json.loads(input())['request_id']\n"
            "say(type='control_response', response=dict(\n"
            "    subtype='success', request_id=hello, response={'hook_on_failure_supported': True}))\n"
            f"input()\n{code}\n"
        )
        path.chmod(0o755)
        return {"path": str(path)}

    return make
