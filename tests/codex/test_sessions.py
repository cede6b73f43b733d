"""Sessions that the user had in Codex itself, made with the real binary and its own tools."""

import json
import subprocess

import PIL.Image
import pytest

from tests.codex.conftest import codex
from veil.core.errors import NotFound
from veil.core.history import Audience, History
from veil.core.messages import Image, Message, Notice, Summary, Text, ToolCall, ToolResult, user_message
from veil.settings.providers import CodexProvider
from veil.testing import Call, Fail, Seen, Think, responses, script
from veil.testing.actions import End
from veil.testing.seen import check_pairs
from veil_engines.codex import binary, logfile, native, transcript
from veil_engines.codex.ui_logs import CodexLogs


@pytest.fixture
def bare(model, codex_home):
    """Runs `codex exec` as the user would, with the scripted model as their own provider."""
    (codex_home / "config.toml").write_text(f"""
        model_provider = "own"
        model_providers.own = {{ name = "own", base_url = "{model.url}/v1" }}
        features.plugins = false
        analytics.enabled = false
        check_for_update_on_startup = false
        tools.update_plan.enabled = true
    """)
    return lambda *args: codex("exec", "--skip-git-repo-check", "--sandbox=danger-full-access", *args)


@pytest.fixture
def logs(codex_home):
    return CodexLogs("codex", CodexProvider())


def calls(messages):
    return [(call.name, call.arguments) for message in messages for call in message.calls]


def results(messages):
    return [result for message in messages for result in message.results]


def parts(messages, kind):
    return [part for message in messages for part in message.parts if isinstance(part, kind)]


def test_commands_patches_images_skills_a_plan_and_a_compaction(model, bare, logs, project, codex_home):
    (project / "old.txt").write_text("one\n")
    (project / "AGENTS.md").write_text("A standing rule")
    (codex_home / "skills/own").mkdir(parents=True)
    (codex_home / "skills/own/SKILL.md").write_text(
        "---\nname: own\ndescription: Mine\n---\nThe skill's body"
    )
    PIL.Image.new("RGB", (4, 4)).save("a.png")
    model.reply = script(
        [Think("Hm"), "Looking.", Call("exec_command", cmd="echo seen; exit 3")],
        Call.patch("*** Update File: old.txt", "*** Move to: new.txt", "@@", "-one", "+1"),
        Call.patch("*** Update File: missing.txt", "@@", "-one", "+1"),
        Call("update_plan", plan=[{"step": "Test it", "status": "pending"}]),
        [Call("view_image", path="a.png"), End(input_tokens=260_000)],
        "The gist",
        "Mine.",
    )
    bare("-mgpt-5.5", "--image=a.png", "Use $own")
    (found,) = logs.recent(None, None)
    messages = logs.read(logs.start_of(found.external_id), 0, final=True).messages
    with pytest.raises(NotFound):
        logs.start_of("no-such-session")
    assert (found.title, found.cwd) == ("Use $own", str(project))
    prompt, skill = (message for message in messages if message.role == "user")
    assert (prompt.text, prompt.automatic, len(parts([prompt], Image))) == ("Use $own", False, 1)
    assert skill.automatic and "The skill's body" in skill.text
    assert [m.text for m in messages if m.role == "assistant" and m.text] == ["Looking.", "Mine."]
    names = ["bash", "edit_file", "bash", "apply_patch", "todo_write", "read_file"]
    assert [name for name, _ in calls(messages)] == names
    assert calls(messages)[0][1] == {"command": "echo seen; exit 3"}
    assert calls(messages)[4][1] == {"todos": [{"content": "Test it", "status": "pending"}]}
    assert [result.is_error for result in results(messages)] == [True, False, False, True, False, False]
    assert "seen" in results(messages)[0].text
    assert len(results(messages)[-1].images) == 1
    viewed = next(message for message in reversed(messages) if message.role == "tool")
    (summary,) = parts(messages, Summary)
    assert summary.text == "The gist"
    assert viewed.seq <= summary.through < messages[-1].seq
    assert [notice.kind for notice in parts(messages, Notice)] == ["compaction"]


def test_code_mode_a_sub_agent_a_limit_and_what_was_added_since(model, bare, project, codex_home):
    parent = script(
        Call(
            "exec",
            input='await tools.exec_command({cmd: "echo a"}); text(await tools.exec_command({cmd: "pwd"}))',
        ),
        Call.patch("*** Add File: new.txt", "+x"),
        Call("exec", input='await tools.exec_command({cmd: "true"}); text(6 * 7)'),
        Call("spawn_agent", message="Count them", task_name="counter", fork_turns="none"),
        Call("wait_agent", timeout_ms=60_000),
        Fail.usage_limit(),
        "Later.",
    )
    model.reply = lambda seen: parent(seen) if "Work" in seen.texts("user") else "There are nine"
    bare("-mgpt-6-sol", "Work")
    (log,) = [
        log for log in codex_home.glob("sessions/**/*.jsonl") if logfile.header(log)["source"] == "exec"
    ]
    first = transcript.read(log, "codex")
    assert calls(first.messages)[:4] == [
        ("bash", {"command": "echo a"}),
        ("bash", {"command": "pwd"}),
        ("write_file", {"path": str(project / "new.txt"), "content": "x\n"}),
        ("bash", {"command": "true"}),
    ]
    assert [name for name, _ in calls(first.messages)[4:]] == ["exec", "spawn_agent", "wait_agent"]
    assert results(first.messages)[4].text.endswith("42")
    assert any(message.automatic and "There are nine" in message.text for message in first.messages)
    assert first.failure.kind == "quota"

    bare("-mgpt-6-sol", "resume", logfile.header(log)["id"], "And now?")
    rest = transcript.read(log, "codex", first.position, after=len(first.messages))
    assert ([message.text for message in rest.messages], rest.failure) == (["And now?", "Later."], None)
    assert first.messages + rest.messages == transcript.read(log, "codex").messages


async def test_a_thread_that_the_user_worked_in_is_taken_in_and_not_deleted(
    model, chat, bare, logs, project, codex_home
):
    model.reply = script("Veil's first.", "The user's own.", "Veil's second.")
    own = {"api_key": None, "base_url": None}
    async with chat(provider=own) as session:
        await session.run("First")
    assert logs.recent(None, None) == []
    thread_id = model.requests[0].body["prompt_cache_key"]
    bare("-mgpt-6-sol", "resume", thread_id, "Typed in Codex")
    (project / "AGENTS.md").write_text("A new prompt, as on the next day")
    async with chat(session.id, provider=own) as session:
        assert (await session.run("Second")).output == "Veil's second."
    assert model.requests[-1].texts("user") == ["First", "Typed in Codex", "Second"]
    assert model.requests[-1].texts("assistant") == ["Veil's first.", "The user's own."]
    assert [found.external_id for found in logs.recent(None, None)] == [thread_id]
    server = subprocess.Popen([binary.find(), "app-server"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    asked = {
        "initialize": {"clientInfo": {"name": "test", "version": "1"}},
        "thread/name/set": {"threadId": thread_id, "name": "Renamed"},
    }
    with server:
        for method, params in asked.items():
            server.stdin.write(
                json.dumps({"id": method, "method": method, "params": params}).encode() + b"\n"
            )
            server.stdin.flush()
            assert "result" in next(reply for reply in map(json.loads, server.stdout) if "id" in reply)
    assert [found.title for found in logs.recent(str(project), 1)] == ["Renamed"]


def write_log(path, *entries, base=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    head = {"type": "session_meta", "payload": {"cwd": "/project", "history_base": base}}
    lines = [entry if isinstance(entry, str) else json.dumps(entry) + "\n" for entry in (head, *entries)]
    path.write_text("".join(lines))
    return path


def item(**payload):
    return {"type": "response_item", "payload": payload}


def typed(text):
    return item(type="message", role="user", content=[{"type": "input_text", "text": text}])


def test_a_turn_that_was_taken_back_is_left_out_or_else_is_said_to_be(codex_home):
    thread, day = "0" * 36, codex_home / "sessions/2026/01"
    old = write_log(day / f"01/rollout-a-{thread}.jsonl", typed("Kept"))
    cut = {"thread_id": thread, "end_byte_offset": old.stat().st_size}
    position = transcript.read(write_log(old, typed("Kept"), typed("Taken back")), "codex").position
    new = write_log(day / f"02/rollout-b-{thread}_{'1' * 36}.jsonl", typed("Instead"), base=cut)
    assert logfile.latest(old) == new
    assert [message.text for message in transcript.read(new, "codex").messages] == ["Kept", "Instead"]
    word, instead = transcript.read(new, "codex", position).messages
    assert ("took back" in word.text, instead.text) == (True, "Instead")
    old.unlink()
    with pytest.raises(NotFound, match="is gone"):
        transcript.read(new, "codex")


def test_what_cannot_be_read_is_named_and_an_open_call_waits_for_its_result(tmp_path):
    call = item(type="function_call", name="shell", call_id="c", arguments='{"command": ["sh", "-c", "ls"]}')
    entries = typed("Go"), "{damaged\n", item(type="hologram"), item(type="message", role="user"), call
    log = write_log(tmp_path / "log.jsonl", *entries, '{"half a line')
    growing, final = (transcript.read(log, "codex", final=final) for final in (False, True))
    assert len(parts(growing.messages, Notice)) == 3
    assert calls(growing.messages) == []
    assert calls(final.messages) == [("bash", {"command": "ls"})]
    write_log(log, *entries, item(type="function_call_output", call_id="c", output="a.txt"))
    assert results(transcript.read(log, "codex", growing.position).messages) == [ToolResult("c", "a.txt")]


@pytest.mark.parametrize("code_mode", [False, True])
def test_veils_calls_are_written_under_codexs_own_tools(code_mode):
    made = [
        ToolCall("a", "bash", {"command": "ls"}),
        ToolCall("b", "edit_file", {"path": "a.py", "old_string": "1\n", "new_string": "2\n"}),
        ToolCall("c", "read_file", {"path": "a b.py", "offset": 3, "limit": 2}),
        ToolCall("d", "mcp__docs__find", {"word": "x"}),
    ]
    answers = [Message("tool", (ToolResult(call.id, "ok"),)) for call in made]
    stored = [user_message("Go"), Message("assistant", (Text("On it."), *made), "other"), *answers]
    items = native.to_items(History(Audience("other")).view(stored), code_mode=code_mode)
    responses.read(seen := Seen("codex-cli", {"input": items}, {}))
    check_pairs(seen)
    assert (seen.flaws, items[1]["phase"]) == ([], "commentary")
    assert [each["type"] for each in items[6:]] == [each["type"] + "_output" for each in items[2:6]]
    assert (items[5]["namespace"], items[5]["name"]) == ("mcp__docs", "find")
    if code_mode:
        assert seen.calls[0] == Call("exec", input='text(await tools.exec_command({"cmd": "ls"}))')
    else:
        assert seen.calls[:3] == [
            Call("exec_command", cmd="ls"),
            Call.patch("*** Update File: a.py", "@@", "-1", "+2"),
            Call("exec_command", cmd="cat -n 'a b.py' | sed -n 3,4p"),
        ]
