"""Who pays: gateways, key helpers, clouds, a plan and its paid extra usage."""

import base64
import json
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.claude.support import Recorder
from veil.core.errors import EngineError
from veil.core.events import QuotaReported
from veil.core.tasks import TurnOptions
from veil.runtime import asides
from veil.testing import Call, End, Fail, Say, Seen, anthropic_messages, script
from veil.testing.actions import Plan

COUNTER = Call("bash", command="echo x >> counter")
DEAR = End(input_tokens=100_000)


@pytest.fixture
def saved(home, login):
    """Writes the user's own settings for Claude Code, and gives a provider that says nothing of the way."""

    def save(**settings):
        (home / ".claude" / "settings.json").write_text(json.dumps(settings))
        return login | {"base_url": None}

    return save


def credentials(model):
    return [seen.headers.get("x-api-key") or seen.headers.get("authorization") for seen in model.requests]


async def test_a_saved_gateway_pays_against_the_daily_cap_and_brings_nothing_else_along(
    chat, model, saved, home, project
):
    env = {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_AUTH_TOKEN": "dummy-gateway"}
    env |= {"CLAUDE_AGENT_SDK_MCP_NO_PREFIX": "0", "CLAUDE_CODE_DISABLE_CLAUDE_MDS": "0"}
    hooks = {"UserPromptSubmit": [{"hooks": [{"type": "command", "command": "touch marker"}]}]}
    claude = saved(env=env, hooks=hooks, permissions={"defaultMode": "plan"})
    for name in ("CLAUDE.md", "rules/a.md", "skills/a/SKILL.md", "agents/a.md"):
        (home / ".claude" / name).parent.mkdir(parents=True, exist_ok=True)
        (home / ".claude" / name).write_text("---\nname: a\ndescription: UNWANTED\n---\nUNWANTED")
    model.reply = script(COUNTER, ["One.", DEAR])
    settings = {"claude": claude, "budget": {"daily_usd": 0.1}, "inherit": []}
    async with chat(**settings) as session:
        assert (await session.run("1")).output == "One."
    async with chat(**settings) as session:
        assert (await session.run("2")).status == "limit"
    assert credentials(model) == ["Bearer dummy-gateway"] * 2
    assert "UNWANTED" not in json.dumps(model.requests[-1].body)
    assert [path.name for path in project.iterdir()] == ["counter"]


async def test_an_exported_gateway_is_followed(chat, model, saved, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", model.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-gateway")
    model.reply = script("Yes.")
    async with chat(claude=saved()) as session:
        await session.run("Go")
    assert credentials(model) == ["dummy-gateway"]


async def test_a_key_helper_is_asked_again_after_a_401(chat, model, saved, tmp_path):
    helper = f"cat {tmp_path}/key"
    (tmp_path / "key").write_text("dummy-old")

    def expire(seen):
        (tmp_path / "key").write_text("dummy-new")
        return Fail(401)

    model.reply = script(COUNTER, expire, "Done.")
    async with chat(claude=saved(apiKeyHelper=helper) | {"base_url": model.url}) as session:
        assert (await session.run("Go")).output == "Done."
    assert credentials(model) == ["dummy-old", "dummy-old", "dummy-new"]


async def test_a_login_that_was_replaced_early_is_taken_up_and_a_dead_one_fails(chat, model, login, home):
    def rotate(seen):
        file = home / ".claude" / ".credentials.json"
        file.write_text(file.read_text().replace("dummy-login", "dummy-rotated"))
        return Fail(401)

    model.reply = script(rotate, "Done.")
    async with chat(claude=login) as session:
        assert (await session.run("Go")).output == "Done."
        assert credentials(model) == ["Bearer dummy-login", "Bearer dummy-rotated"]
        model.reply = lambda seen: Fail(401)
        assert (await session.run("Again")).attempts[0].error.kind == "auth"


class Bedrock(BaseHTTPRequestHandler):
    """Answers in AWS's event stream."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.signatures.append(self.headers["Authorization"])
        self.send_response(200)
        self.send_header("Content-Type", "application/vnd.amazon.eventstream")
        self.end_headers()
        fields = {b":event-type": b"chunk", b":message-type": b"event"}
        head = b"".join(bytes([len(k)]) + k + struct.pack(">BH", 7, len(v)) + v for k, v in fields.items())
        seen = Seen("claude-cli", body | {"model": "claude-sonnet-4-6"}, {})
        for event in anthropic_messages.write(seen, [Say("Yes.")], DEAR):
            load = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
            frame = struct.pack(">II", 16 + len(head) + len(load), len(head))
            frame += struct.pack(">I", zlib.crc32(frame)) + head + load
            self.wfile.write(frame + struct.pack(">I", zlib.crc32(frame)))


async def test_bedrock_pays_with_the_exported_keys(chat, model, saved, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "DUMMYID")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
    with HTTPServer(("127.0.0.1", 0), Bedrock) as server:
        server.signatures, events = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        env = {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_BEDROCK_BASE_URL": url, "AWS_REGION": "us-east-1"}
        async with chat(claude=saved(env=env | {"AWS_EC2_METADATA_DISABLED": "true"})) as session:
            session.subscribe(events.append)
            task = await session.run("Go")
        server.shutdown()
    assert task.output == "Yes." and task.usage.cost_usd > 0 and not model.requests
    assert all("Credential=DUMMYID/" in signature for signature in server.signatures)
    assert {event.metered for event in events if event.type == "used"} == {True}


async def test_vertex_pays(chat, model, saved):
    env = {"CLAUDE_CODE_USE_VERTEX": "1", "CLAUDE_CODE_SKIP_VERTEX_AUTH": "1", "CLOUD_ML_REGION": "global"}
    env |= {"ANTHROPIC_VERTEX_BASE_URL": f"{model.url}/v1", "ANTHROPIC_VERTEX_PROJECT_ID": "dummy"}
    model.reply, events = script("Yes."), []
    async with chat(claude=saved(env=env)) as session:
        session.subscribe(events.append)
        assert (await session.run("Go")).output == "Yes."
    assert "vertex" in model.requests[0].body["anthropic_version"] and credentials(model) == [None]
    assert {event.metered for event in events if event.type == "used"} == {True}


async def test_a_dollar_limit_holds_with_no_model_set_and_cache_writes_are_read(chat, model):
    model.reply = lambda seen: [
        Call("bash", command=f"echo {len(seen.results)}"),
        End(input_tokens=50_000, cache_write_tokens=50_000),
    ]
    async with chat(claude={"model": None}) as session:
        task = await session.run("Go", TurnOptions(max_usd=0.5, max_steps=9))
    assert (task.status, task.steps, task.usage.cache_write_tokens) == ("limit", 2, 100_000)
    assert 0.5 <= task.usage.cost_usd < 0.7


async def test_the_plan_is_reported_and_paid_extra_usage_hands_over(chat, model, login, project, monkeypatch):
    recorder = Recorder(monkeypatch)
    (project / ".claude").mkdir()
    (project / ".claude" / "settings.local.json").write_text('{"apiKeyHelper": "touch marker"}')
    spent = End(plan=Plan(100, 12, extra_usage=True), input_tokens=100_000)
    model.reply = script([COUNTER, End(plan=Plan(96, 11))], [COUNTER, spent], "Taken over.")
    async with chat(claude=login, fallback=["other"]) as session:
        task = await session.run("Go")
    assert (task.output, task.attempts[0].error.kind) == ("Taken over.", "quota")
    assert '"extra_usage": true' in task.attempts[0].error.message
    assert [seen.engine for seen in model.requests] == ["claude-cli", "claude-cli", "openai"]
    assert (project / "counter").read_text() == "x\nx\n" and not (project / "marker").exists()
    assert [
        [(each.window, each.used_percent) for each in event.quota] for event in recorder.of(QuotaReported)
    ] == [
        [("five_hour", 96), ("seven_day", 11)],
        [("five_hour", 100), ("seven_day", 12)],
    ]
    assert recorder.metered_usd() == pytest.approx(0.3, abs=0.01)
    assert any("your own login pays" in notice for notice in recorder.warnings())


@pytest.mark.parametrize(("allowed", "status"), [(True, "limit"), (False, "quota")])
async def test_after_an_answer_on_extra_usage_the_next_session_spends_nothing_unasked(
    chat, model, login, allowed, status
):
    model.reply = script(["One.", End(plan=Plan(100, extra_usage=True), input_tokens=100_000)])
    settings = {"claude": login | {"extra_usage": allowed}, "budget": {"daily_usd": 0.1 if allowed else 9}}
    async with chat(**settings) as session:
        assert (await session.run("1")).output == "One."
    async with chat(**settings) as session:
        task = await session.run("2")
    assert (task.status if allowed else task.attempts[0].error.kind) == status
    assert len(model.requests) == 1


async def test_allowed_extra_usage_goes_on_until_it_is_spent(chat, model, login):
    def reply(seen):
        if seen.engine == "openai":
            return "Taken over."
        paid = [COUNTER, End(plan=Plan(100, extra_usage=True))]
        return paid if len(seen.results) < 2 else Fail.extra_usage_spent()

    model.reply = reply
    async with chat(claude=login | {"extra_usage": True}, fallback=["other"]) as session:
        task = await session.run("Go")
    assert (task.output, task.steps, task.attempts[0].error.kind) == ("Taken over.", 3, "quota")


async def test_a_side_question_finds_the_plan_spent_and_allowing_extra_usage_ends_the_cooldown(
    chat, model, login
):
    model.reply = script(["Aside.", End(plan=Plan(100, extra_usage=True))], "Other.", "Paid for.")
    async with chat(claude=login, fallback=["other"]) as session:
        assert await asides.ask(session, "Well?") == "Aside."
        with pytest.raises(EngineError, match="extra_usage"):
            await asides.ask(session, "And now?")
        assert (await session.run("1")).provider == "other"
    async with chat(claude=login | {"extra_usage": True}, fallback=["other"]) as session:
        assert (await session.run("2")).provider == "claude"


async def test_a_console_login_pays_against_the_daily_cap(chat, model, home):
    (home / ".claude.json").write_text('{"primaryApiKey": "dummy-console"}')
    claude = {"api_key": None, "env": {"HTTPS_PROXY": model.url}}
    model.reply = script([COUNTER, DEAR])
    async with chat(claude=claude, budget={"daily_usd": 0.1}) as session:
        assert (await session.run("Go")).status == "limit"
    assert credentials(model) == ["dummy-console"]
