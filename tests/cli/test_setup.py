"""`veil init`, `trust`, `doctor`, `agents`, `providers` and `usage`."""

import json

from tests.support import configure
from veil.testing import End, Fail, ScriptedModel, script


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_init_writes_a_project_that_works_and_overwrites_nothing(model, project, cli):
    assert "Wrote .veil/settings.json" in cli("init").out
    write(project / ".veil/agents/reviewer/AGENT.md", "You review in verse.")
    assert cli("init", "--json").json["written"] == []
    assert [agent["name"] for agent in cli("agents", "--json").json] == ["default", "reviewer"]
    assert "Reviews changes" in cli("agents").out
    assert "not trusted" not in cli("task", "Hi", "--agent", "reviewer").err
    prompt = cli("agents", "show", "reviewer").out
    assert "You review in verse." in prompt
    assert prompt.strip() == model.requests[0].system.strip()
    assert "Did you mean" in cli("agents", "show", "reveiwer", status=2).err


def test_trust_names_what_it_enables_and_can_be_revoked(model, project, cli):
    hook = {"hooks": [{"type": "command", "command": "echo >> ran"}]}
    write(project / ".veil/settings.json", json.dumps({"hooks": {"UserPromptSubmit": [hook]}}))
    assert "veil trust" in cli("task", "Hi").err
    assert "veil trust" in cli("doctor").out
    assert not (project / "ran").exists()
    cli("--trust", "task", "Hi")
    cli("task", "Hi", "--trust")
    assert ".veil/settings.json: hooks" in cli("trust").out
    cli("task", "Hi")
    cli("trust", "--revoke")
    cli("task", "Hi")
    assert (project / "ran").read_text() == "\n" * 3
    write(project / ".veil/settings.json", "broken")
    assert cli("trust", "--revoke", "--json").json["trusted"] is False
    cli("trust", status=2)


def test_trust_works_where_the_settings_load_only_with_it(model, home, project, cli):
    write(home / ".veil/settings.json", '{"routing": {"default": "own"}}')
    write(project / ".veil/settings.json", json.dumps({"providers": {"own": model.provider()}}))
    assert "veil trust" in cli("task", "Hi", status=2).err
    cli("trust")
    cli("task", "Hi")


def test_doctor_reports_each_provider_and_fails_on_an_error(model, project, cli):
    healthy = cli("doctor").out
    assert "settings.json" in healthy
    assert "veil.db" in healthy
    configure(providers={"a": model.provider(), "b": {"type": "codex-cli", "path": "/no/codex"}})
    report = cli("doctor", "--json", status=1).json
    errors = {
        name: [f for f in found if f["level"] == "error"] for name, found in report["providers"].items()
    }
    assert (report["ok"], errors["a"]) == (False, [])
    assert "/no/codex" in errors["b"][0]["text"]
    cli("doctor", "--provider", "a")
    cli("doctor", "--provider", "c", status=2)
    write(project / ".veil/agents/odd/agent.json", '{"permissions": {"deny": ["bash(oops"]}}')
    assert "bash(oops" in cli("doctor", "--provider", "a", status=1).out
    assert not model.requests


def test_doctor_with_nothing_set_up_says_how_to_start(cli):
    assert "OPENAI_API_KEY" in cli("doctor", status=1).out


def test_providers_shows_cooldowns_and_clears_them(model, cli):
    with ScriptedModel(lambda seen: Fail.usage_limit(7200)) as spent:
        configure(providers={"a": spent.provider(), "b": model.provider()})
        for clear in (["--clear"], ["clear"], ["clear", "a"]):
            cli("task", "Hi")
            assert "quota" in cli("providers").out
            first, _ = cli("providers", "clear", "b", "--json").json
            assert first["cooldown"]["kind"] == "quota"
            assert [entry["cooldown"] for entry in cli("providers", *clear, "--json").json] == [None, None]
    assert len(spent.requests) == 3
    assert "no provider 'c'" in cli("providers", "clear", "c", status=2).err


def test_usage_adds_up_and_never_calls_an_unknown_cost_free(model, cli):
    assert cli("usage", "--json").json == []
    model.reply = script(*[["Hi", End(input_tokens=1_000_000, output_tokens=500_000)]] * 2)
    configure(providers={"a": model.provider(prices={"input": 1, "output": 2}), "b": model.provider()})
    cli("task", "Hi")
    cli("task", "Hi", "--provider", "b")
    assert {row["provider"]: row["usage"]["cost_usd"] for row in cli("usage", "--json").json} == {
        "a": 2,
        "b": None,
    }
    table = cli("usage", "--days", 1).out
    assert "unknown" in table
    assert "Metered: 2,000,000 tokens in, 1,000,000 out, $2.00, not counting" in table
