"""The binary, the login, the user's own configuration and the user's own sessions."""

import base64
import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.codex.conftest import app_servers, codex
from tests.support import configure
from veil.app import open_runtime
from veil.core.errors import EngineError
from veil.core.events import Used
from veil.core.tasks import TurnOptions
from veil.testing import Call, Fail, ScriptedModel, script
from veil.testing.actions import End, Plan
from veil_engines.codex import binary


@pytest.fixture
def backend():
    """ChatGPT's account service, which is down until `status` is 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            origin = f"https://127.0.0.1:{server.server_port}"
            routing = {"workspace_backend_origin": origin, "account_routing_override": "NO_CONSTRAINT"}
            self.send_response(server.status if "accounts/check" in self.path else 404)
            self.end_headers()
            self.wfile.write(json.dumps({"accounts": [{"id": "dummy", **routing}]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.url = 404, f"http://127.0.0.1:{server.server_port}/backend-api"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def report(findings):
    return {(finding.topic, finding.level): finding.text for finding in findings}


async def test_the_users_configuration_adds_no_tool_and_stays_unchanged(model, chat, project, codex_home):
    def touch(name):
        return f'command = "touch"\nargs = ["{project}/{name}.marker"]'

    config = f"""
        notify = ["touch", "{project}/notify.marker"]
        web_search = "live"
        approval_policy = "never"
        approvals_reviewer = "auto_review"
        sandbox_mode = "danger-full-access"
        developer_instructions = "Words of config.toml"
        tools.update_plan.enabled = true
        [features]
        shell_tool = true
        code_mode = true
        multi_agent_v2 = true
        request_permissions_tool = true
        [mcp_servers.mine]
        {touch("mcp")}
        required = true
        [projects."{project}"]
        trust_level = "trusted"
    """
    (codex_home / "config.toml").write_text(config)
    subprocess.run(["git", "init", "-q"], check=True)
    (project / ".codex").mkdir()
    (project / ".codex/config.toml").write_text(f"[mcp_servers.theirs]\n{touch('project')}\nrequired = true")
    (codex_home / "skills/own").mkdir(parents=True)
    (codex_home / "skills/own/SKILL.md").write_text("---\nname: own\ndescription: Words of a skill\n---\nGo.")
    shell = Call("exec_command", cmd="touch shell.marker")
    model.reply = script([shell, Call.patch("*** Add File: patch.marker", "+x")], "Refused.")
    async with chat(mode="default", inherit=[]) as session:
        assert (await session.run("Use $own")).output == "Refused."
    first = model.requests[0]
    groups = next(item["tools"] for item in first.body["input"] if item["type"] == "additional_tools")
    others = {tool["name"] for group in groups if group["name"] != "veil" for tool in group["tools"]}
    assert others == {"apply_patch"}
    assert "Words of" not in str(first.body)
    assert list(project.glob("*.marker")) == []
    assert (codex_home / "config.toml").read_text() == config


async def test_the_saved_login_pays_and_an_exported_key_does_not(model, chat, engine, monkeypatch):
    def reply(seen):
        (server,) = app_servers()
        assert "stray" not in str(server.environ())
        assert "the prompt" not in str(server.cmdline())
        return "Hello."

    codex("login", "--with-api-key", input="sk-dummy-saved")
    monkeypatch.setenv("CODEX_API_KEY", "sk-stray")
    model.reply = reply
    async with chat(provider={"api_key": None}) as session:
        assert (await session.run("the prompt")).output == "Hello."
    assert model.requests[0].headers["authorization"] == "Bearer sk-dummy-saved"
    async with engine() as checked:
        found = report(await checked.check())
    assert "${CODEX_API_KEY}" in found["account", "warning"]
    assert {("binary", "ok"), ("version", "ok"), ("login", "ok"), ("account", "ok")} <= found.keys()
    assert "sk-" not in str(found)


@pytest.fixture
def chatgpt(codex_home, backend):
    """A made-up ChatGPT login."""
    claims = {
        "email": "ada@example.com",
        "exp": int(time.time()) + 86_400,
        "https://api.openai.com/auth": {"chatgpt_plan_type": "plus", "chatgpt_account_id": "dummy"},
    }
    token = f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.c2ln"
    tokens = {"id_token": token, "access_token": token, "refresh_token": "dummy", "account_id": "dummy"}
    login = {"tokens": tokens, "last_refresh": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}
    (codex_home / "auth.json").write_text(json.dumps(login))
    (codex_home / "config.toml").write_text(f'chatgpt_base_url = "{backend.url}"')


async def test_a_subscription_is_not_metered_and_needs_no_account_call(model, chat, engine, chatgpt, backend):
    model.reply, events = script("Hello."), []
    async with chat(provider={"api_key": None}) as session:
        session.subscribe(events.append)
        task = await session.run("Hi")
    assert task.output == "Hello.", task.error
    assert [event.metered for event in events if isinstance(event, Used)] == [False]
    async with engine(base_url=f"{model.url}/v1") as checked:
        assert "A ChatGPT plan pays" in report(await checked.check())["account", "warning"]
        backend.status = 200
        found = report(await checked.check())
    assert "plus plan of ada@example.com" in found["account", "ok"]


@pytest.mark.parametrize("extra_usage", [False, True])
async def test_credits_pay_only_with_extra_usage_and_are_then_metered(model, chat, chatgpt, extra_usage):
    plans = [End(plan=Plan(percent, 10, extra_usage=True)) for percent in (50, 100, 100)]
    look, events = Call("bash", command="true"), []
    model.reply = script([look, plans[0]], [look, plans[1]], ["Paid for.", plans[2]])
    async with chat(provider={"api_key": None, "extra_usage": extra_usage}) as session:
        session.subscribe(events.append)
        task = await session.run("Work")
    metered = [event.metered for event in events if isinstance(event, Used)]
    if extra_usage:
        assert (task.output, metered) == ("Paid for.", [False, True, True])
    else:
        assert (task.attempts[0].error.kind, len(model.requests)) == ("quota", 2)
        assert "extra_usage" in task.attempts[0].error.message
        async with chat(provider={"api_key": None}) as session:
            assert ((await session.run("More")).error.kind, len(model.requests)) == ("quota", 2)


async def test_chatgpt_serves_its_models_and_a_model_that_it_lacks_is_named(chatgpt):
    with ScriptedModel(script("Hello."), vendor="chatgpt") as model:
        configure(providers={"codex": model.provider("codex-cli", api_key=None)})
        async with open_runtime() as runtime, runtime.session() as session:
            assert (await session.run("Hi")).output == "Hello."
            error = (await session.run("Hi", TurnOptions(model="o3"))).attempts[0].error
    assert model.requests[0].headers["originator"] == "veil"
    assert error.kind == "unavailable"
    assert error.message.startswith("The 'o3' model is not supported")


async def test_the_users_own_model_provider_pays_and_their_login_does_not(
    model, chat, engine, chatgpt, codex_home, monkeypatch
):
    (codex_home / "config.toml").write_text(f"""
        model = "house-model"
        model_provider = "gateway"
        [model_providers.gateway]
        name = "The gateway"
        base_url = "{model.url}/v1"
        env_key = "GATEWAY_KEY"
        env_http_headers = {{ X-Team = "TEAM" }}
    """)
    async with engine() as checked:
        assert "needs GATEWAY_KEY" in report(await checked.check())["login", "error"]
    monkeypatch.setenv("GATEWAY_KEY", "dummy-gateway")
    monkeypatch.setenv("TEAM", "blue")
    model.reply, events = script("Hello.", Fail(500)), []
    async with chat(provider={"api_key": None, "base_url": None, "model": None}) as session:
        session.subscribe(events.append)
        assert (await session.run("Hi")).output == "Hello."
        assert (await session.run("Again")).attempts[0].error.kind == "transient"
    first, _ = model.requests
    assert (first.headers["authorization"], first.headers["x-team"]) == ("Bearer dummy-gateway", "blue")
    assert first.model == "house-model"
    assert [event.metered for event in events if isinstance(event, Used)] == [True]
    async with engine() as checked:
        found = report(await checked.check())
    assert found["account", "ok"].startswith("gateway, the model_provider")
    assert "house-model is not in the catalog" in found["model", "warning"]


async def test_with_no_login_nothing_is_sent(model, chat):
    async with chat(provider={"api_key": None}) as session:
        error = (await session.run("Hi")).attempts[0].error
    assert (error.kind, model.requests) == ("auth", [])
    assert f"{binary.find(os.environ.get('PYTEST_CODEX'))} login" in error.message


async def test_a_codex_that_cannot_start_says_why(engine, codex_home, wrapper):
    async def problem(**settings):
        async with engine(api_key="dummy", **settings) as checked:
            return report(await checked.check())["binary", "error"]

    assert "There is no program at /nowhere/codex" in await problem(path="/nowhere/codex")
    assert "Veil needs Codex" in await problem(path="false")
    assert "not JSON" in await problem(path=wrapper("print('{half', flush=True)"))
    assert "No output" in await problem(path=wrapper("sys.stdin.read()"), idle_timeout=0.5)


def test_the_binary_comes_from_the_extra_and_else_from_path(monkeypatch, tmp_path):
    bundled = binary.find()
    (tmp_path / "codex").symlink_to(bundled)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert binary.find() == bundled
    monkeypatch.setitem(sys.modules, "codex_cli_bin", None)
    assert binary.find() == tmp_path / "codex"
    monkeypatch.setenv("PATH", "")
    with pytest.raises(EngineError, match="`codex` extra"):
        binary.find()
