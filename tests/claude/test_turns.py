"""What reaches the model, what stays warm, and what a turn is charged."""

import json
import subprocess
import sys
from itertools import pairwise

import pytest

from tests.claude.support import running
from veil.core.messages import Notice
from veil.core.tasks import TurnOptions
from veil.runtime import asides
from veil.testing import Call, End, Fail, Think, script

OTHER = TurnOptions(provider="other")


def prefix(seen):
    """A request as the prompt cache sees it."""

    def plain(content):
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return [{key: value for key, value in block.items() if key != "cache_control"} for block in blocks]

    messages = [(message["role"], plain(message["content"])) for message in seen.body["messages"]]
    return [seen.body["tools"], plain(seen.body["system"]), *messages]


def assert_each_extends_the_last(requests):
    prefixes = [prefix(seen) for seen in requests if seen.engine == "claude-cli"]
    for before, after in pairwise(prefixes):
        assert after[: len(before)] == before


def files(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


async def test_only_veils_layers_reach_the_model_and_each_does_once(chat, model, project, home):
    touch = {"type": "command", "command": f"touch {project}/marker"}
    own = {"hooks": {"UserPromptSubmit": [{"hooks": [touch]}]}, "enableAllProjectMcpServers": True}
    for folder in (home, project):
        (folder / ".claude").mkdir()
        (folder / ".claude" / "settings.json").write_text(json.dumps(own))
        (folder / ".claude" / "CLAUDE.md").write_text("UNWANTED")
    (project / ".mcp.json").write_text(
        json.dumps({"mcpServers": {"x": {"command": "touch", "args": ["marker"]}}})
    )
    (project / "AGENTS.md").write_text("Our rules.")
    (project / "sub").mkdir()
    for name in ("sub/CLAUDE.md", "private.txt"):
        (project / name).write_text("UNWANTED")
    (project / "sub" / "a.txt").write_text("alpha")
    model.reply = script(Call("read_file", path="sub/a.txt"), "One.", "Two.")
    async with chat(inherit=[]) as session:
        await session.run("Hello")
        await session.run("/clear @private.txt")
    last = model.requests[-1]
    assert last.texts("user") == ["Hello", "/clear @private.txt"]
    assert "You are Claude Code" in last.system
    assert json.dumps(last.body).count("Our rules.") == 1 and "PowerShell" not in last
    assert "UNWANTED" not in last and not last.texts("reminder")
    assert not (project / "marker").exists()
    assert b"Hello" not in files(home / ".claude") + files(home / ".cache")


async def test_the_cli_stays_warm_until_the_brief_changes_and_each_turn_pays_its_share(chat, model):
    model.reply = lambda seen: ["Yes.", End(input_tokens=1000, output_tokens=100, cached_tokens=400)]
    async with chat() as session:
        tasks = [await session.run("1")]
        first = running()
        await session.note("A silent note.")
        tasks.append(await session.run("2"))
        assert running() == first and len(first) == 1
        tasks.append(await session.run("3", TurnOptions(effort="low")))
        assert running() != first and len(running()) == 1
    assert not running()
    assert "A silent note." in model.requests[1]
    assert model.requests[2].effort == "low"
    for task in tasks:
        assert (task.usage.input_tokens, task.usage.output_tokens, task.steps) == (1000, 100, 1)
        assert task.usage.cost_usd == pytest.approx((600 * 3 + 400 * 0.3 + 100 * 15) / 1e6)


@pytest.mark.parametrize("name", ["claude-sonnet-4-6", "claude-opus-5-6"])
async def test_a_returning_claude_gets_what_it_missed_and_keeps_its_prefix(chat, model, project, name):
    (project / "a.txt").write_text("token-a")
    (project / "b.txt").write_text("token-b")
    model.reply = script(
        [Think("Hm."), Call("read_file", path="a.txt"), Call("bash", command="echo token-c")],
        "Got a.",
        Call("read_file", path="b.txt").with_id("functions.Read:0"),
        "Got b.",
        Call("edit_file", path="b.txt", old_string="token-b", new_string="edited"),
        "Got both.",
        "Still here.",
    )
    async with chat(claude={"model": name}) as session:
        await session.run("1")
        await session.run("2", OTHER)
        await session.run("3")
    async with chat(session.id, claude={"model": name}) as session:
        assert (await session.run("4")).output == "Still here."
    last = model.requests[-1]
    assert last.texts("user") == ["1", "2", "3", "4"]
    assert last.texts("reasoning") == ["Hm."]
    assert [sum(f"token-{letter}" in text for text in last.results) for letter in "abc"] == [1, 1, 1]
    assert (project / "b.txt").read_text() == "edited"
    assert_each_extends_the_last(model.requests)


async def test_huge_prompts_and_lines_work_and_no_prompt_is_in_argv(chat, model, project):
    (project / ".veil" / "agents" / "default").mkdir(parents=True)
    (project / ".veil" / "agents" / "default" / "AGENT.md").write_text("rule " * 40_000)
    prompt, answer = "word " * 400_000, "long " * 1_000_000
    model.reply = script([answer, End(input_tokens=10)], "Next.")
    async with chat(claude={"model": "claude-opus-5-6", "env": {"DISABLE_COMPACT": "1"}}) as session:
        assert (await session.run(prompt)).output.strip() == answer.strip()
        assert len(" ".join(running()[0].cmdline())) < 2000
        assert (await session.run("More")).output == "Next."
    for seen in model.requests:
        assert seen.system.count("rule ") >= 39_999 and seen.texts("user")[0].strip() == prompt.strip()


async def test_the_saved_login_pays_and_is_not_copied(chat, model, login, home, monkeypatch, tmp_path):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-stray")
    model.reply = script("Paid.", Fail.usage_limit(7200), "Taken over.")
    events = []
    async with chat(claude=login, fallback=["other"]) as session:
        session.subscribe(events.append)
        await session.run("1")
        assert b"dummy-login" not in files(home / ".veil") + files(tmp_path / "tmp")
        assert [event.metered for event in events if event.type == "used"] == [False, False]
        task = await session.run("2")
    assert model.requests[0].headers["authorization"] == "Bearer dummy-login"
    assert "x-api-key" not in model.requests[0].headers
    assert (task.output, task.attempts[0].error.kind) == ("Taken over.", "quota")
    assert Notice("rate_limit", "Claude's five-hour limit is reached.") in events


async def test_a_side_question_has_no_tools_and_leaves_no_trace(chat, model, home):
    model.reply = script(Call("bash", command="echo hi"), "One.", "Aside.", "Two.")
    async with chat() as session:
        await session.run("1")
        warm = running()
        assert await asides.ask(session, "By the way?") == "Aside."
        assert running() == warm
        await session.run("2")
    *_, aside, last = model.requests
    assert not aside.tools and "One." in aside
    assert "By the way?" not in last and "Aside." not in last
    assert b"By the way?" not in files(home)


async def test_claudes_own_compaction_is_reported_and_outlives_a_restart_and_a_hand_over(chat, model):
    def reply(seen):
        if "<summary>" in seen.prompt:
            return "<summary>They said things.</summary>"
        return ["Fine.", End(input_tokens=190_000 if seen.prompt == "fill" else 100)]

    model.reply = reply
    events = []
    async with chat() as session:
        session.subscribe(events.append)
        for prompt in ("forgotten", "fill", "after"):
            assert (await session.run(prompt)).output == "Fine."
    notices = [part for message in session.messages for part in message.parts] + events
    assert any(isinstance(notice, Notice) and notice.kind == "compaction" for notice in notices)
    async with chat(session.id) as session:
        await session.run("elsewhere", OTHER)
        await session.run("again")
    *_, other, back = model.requests
    assert "forgotten" in other and "forgotten" not in back
    assert json.dumps(back.body).count("They said things.") == 1 and "elsewhere" in back
    assert sum("<summary>" in seen.prompt for seen in model.requests) == 1


def test_the_sdk_is_imported_off_the_event_loop(chain):
    chain([Call("bash", command="true"), "Done."], engines=["claude-cli"])
    code = """
import sys, threading, anyio
from veil.app import open_runtime

def note(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] in ("claude_agent_sdk", "mcp", "openai"):
        threads.add(threading.current_thread() is threading.main_thread())

async def main():
    async with open_runtime() as runtime, runtime.session() as session:
        print((await session.run("Go")).output, threads)

threads = set()
sys.addaudithook(note)
anyio.run(main)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "Done. {False}\n"
