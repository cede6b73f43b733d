"""`veil acp` as an editor meets it. A process costs seconds, so each test is a whole sitting."""

import json
import sys
from base64 import b64encode
from pathlib import Path

import anyio
import psutil
import pytest
from acp import RequestError, schema
from PIL import Image

from tests.support import wait_for
from tests.tools.test_images import saved
from veil.app import open_runtime
from veil.testing import Call, End, Fail, Think, script

PNG = b64encode(saved(Image.new("RGB", (1, 1)))).decode()
SMALL_SERVER = str(Path(__file__).parents[1] / "tools" / "small_server.py")


def diff(path, old, new):
    return {"type": "diff", "path": str(path), "new_text": new} | ({"old_text": old} if old else {})


def image(data):
    return schema.ImageContentBlock(data=data, mime_type="image/png")


async def until(condition):
    return await anyio.to_thread.run_sync(wait_for, condition)


async def refused(request):
    with pytest.raises(RequestError) as raised:
        await request
    return raised.value


async def test_a_sitting_with_approvals_modes_and_a_reload(chain, open_editor, project):
    todos = [{"content": "Edit", "status": "in_progress"}, {"content": "Check", "status": "pending"}]
    command = f"touch {'x' * 150}; touch last"
    a, b = chain(
        [
            [Think("Hmm."), "Looking.", Call("read_file", path="a b.txt"), Call("todo_write", todos=todos)],
            Call("edit_file", path="a b.txt", old_string="two", new_string="2").with_id("same"),
            Call("write_file", path="new.txt", content="new\n").with_id("same"),
            Call("bash", command=command),
            Call("bash", command="touch cancelled"),
            Call("bash", command="echo '```'"),
            ["Do", "ne.", End(input_tokens=900, output_tokens=100, cost_usd=0.5)],
        ],
        ["From b."],
        mode="default",
        a={"context_window": 200_000, "model": "small"},
        b={"model": "large"},
    )
    (project / "a b.txt").write_text("one\ntwo\n")
    async with open_editor() as editor:
        offer = editor.hello.agent_capabilities
        assert offer.load_session and offer.prompt_capabilities.image and not offer.prompt_capabilities.audio
        opened = await editor.agent.new_session(cwd=str(project), mcp_servers=[])
        session = opened.session_id
        assert (opened.modes.current_mode_id, len(opened.modes.available_modes)) == ("default", 4)

        editor.choices = ["session", "reject", None]
        reply = await editor.say(
            session,
            "Fix ",
            schema.ResourceContentBlock(name="a b.txt", uri=(project / "a b.txt").as_uri()),
            "as in",
            schema.EmbeddedResourceContentBlock(
                resource=schema.TextResourceContents(uri="file:///notes.md", text="Use digits.")
            ),
            image(PNG),
        )
        assert reply.stop_reason == "end_turn" and reply.usage.input_tokens >= 900
        assert a.requests[0].prompt.startswith(f"Fix {project}/a b.txt as in /notes.md\n\n<attachment")
        assert "Use digits." in a.requests[0].prompt and len(a.requests[0].images) == 1
        assert (editor.text(), editor.text("agent_thought_chunk")) == ("Looking.Done.", "Hmm.")
        assert [entry.status for entry in editor.of("plan")[0].entries] == ["in_progress", "pending"]
        usage = editor.of("usage_update")[-1]
        assert (usage.used, usage.size, usage.cost.amount) == (1000, 200_000, 0.5)
        calls = editor.calls()
        assert [(call["kind"], call["status"]) for call in calls] == [
            *(("read", "completed"), ("think", "completed"), ("edit", "completed"), ("edit", "completed")),
            *(("execute", "failed"), ("execute", "failed"), ("execute", "completed")),
        ]
        assert calls[0]["title"] == "read_file(a b.txt)"
        assert calls[2]["locations"] == [{"path": str(project / "a b.txt"), "line": 1}]
        assert calls[2]["content"] == [diff(project / "a b.txt", "one\ntwo\n", "one\n2\n")]
        assert calls[3]["content"] == [diff(project / "new.txt", None, "new\n")]
        assert calls[6]["content"][0]["content"]["text"].startswith("````\n```\n")
        (edit, options), (shell, _), *_ = editor.asked
        assert (edit.tool_call_id, edit.content[0].new_text) == (calls[2]["tool_call_id"], "one\n2\n")
        assert [option.kind for option in options] == ["allow_once", *["allow_always"] * 2, "reject_once"]
        assert "touch last" not in shell.title and command in shell.content[0].content.text
        assert sorted(path.name for path in project.iterdir()) == ["a b.txt", "new.txt"]

        live = editor.text(), editor.text("agent_thought_chunk"), [call["content"] for call in calls]
        editor.updates.clear()
        await editor.agent.load_session(cwd=str(project), session_id=session, mcp_servers=[])
        contents = [call["content"] for call in editor.calls()]
        assert (editor.text(), editor.text("agent_thought_chunk"), contents) == live
        assert editor.text("user_message_chunk").startswith("Fix ") and len(editor.of("plan")) == 1
        listed = (await editor.agent.list_sessions(cwd=str(project))).sessions
        assert [(one.session_id, one.title[:4]) for one in listed] == [(session, "Fix ")]
        assert (await editor.agent.list_sessions(cwd=str(project.parent))).sessions == []

        # With no forms, a question ends the turn and the next prompt answers it.
        a.reply = script(
            Call("ask_user", question="Which colour?", options=["red", "blue"]),
            Call("write_file", path="plan.txt", content="x"),
            "A plan.",
        )
        await editor.agent.set_session_mode(session_id=session, mode_id="bypassPermissions")
        assert (await editor.say(session, "Paint it")).stop_reason == "end_turn"
        assert editor.text() == "Which colour?\n\n- red\n- blue\n\n"
        await editor.agent.set_session_mode(session_id=session, mode_id="plan")
        await editor.say(session, "red")
        assert a.requests[-1].results[-2] == "red" and "Plan mode" in a.requests[-1].results[-1]

        plan = "## Paint\n\n1. Write `red.txt`"
        a.reply = script(
            Call("present_plan", plan="Burn it"),
            Call("present_plan", plan=plan),
            Call("write_file", path="red.txt", content="red"),
            Call("bash", command="touch wet"),
            Call("bash", command="touch dry"),
            Call("write_file", path="late.txt", content="x"),
            "Painted.",
        )

        async def back_to_plan_mode():
            await editor.agent.set_session_mode(session_id=session, mode_id="plan")
            return "once"

        editor.asked, editor.choices = [], ["reject", "session", "always", back_to_plan_mode]
        await editor.say(session, "Plan it")
        _, (shown, options), *_ = editor.asked
        assert (shown.kind, shown.content[0].content.text) == ("switch_mode", plan)
        assert [option.name for option in options][1:] == ["Carry it out, accepting edits", "Keep planning"]
        assert "did not approve" in a.requests[-1].results[-6] and "Plan mode" in a.requests[-1].results[-1]
        assert [one.current_mode_id for one in editor.of("current_mode_update")] == ["acceptEdits", "plan"]
        assert (project / "red.txt").exists() and not (project / "late.txt").exists()
        assert "bash(touch wet)" in (project / ".veil/settings.local.json").read_text()

        chosen = await editor.agent.set_config_option(session_id=session, config_id="provider", value="b")
        assert [option.current_value for option in chosen.config_options] == ["plan", "b", "large"]
        (offered,) = [option for option in chosen.config_options if option.category == "model"]
        assert [option.value for option in offered.options] == ["*", "small", "large"]
        for model, provider in (("small", "a"), ("large", "b")):
            chosen = await editor.agent.set_config_option(session_id=session, config_id="model", value=model)
            assert [option.current_value for option in chosen.config_options] == ["plan", provider, model]
        await editor.say(session, "And you?")
        assert editor.text().endswith("From b.") and "Which colour?" in str(b.requests[0].body)


@pytest.mark.slow
async def test_stops_errors_folders_and_the_editors_servers(
    chain, open_editor, project, tmp_path, monkeypatch
):
    (model,) = chain([], mode="default", a={"max_retries": 0})
    monkeypatch.setenv("PRIVATE", "kept")
    other = tmp_path / "other"
    for folder in (project, other):
        (folder / ".veil").mkdir(parents=True)
        (folder / ".veil/settings.json").write_text('{"permissions": {"allow": ["bash"]}}')
    forms = schema.ElicitationCapabilities(form=schema.ElicitationFormCapabilities())
    async with open_editor("--trust", "--max-steps", "3", elicitation=forms) as editor:
        agent = editor.agent
        assert (await refused(editor.say("nothing", "Hi"))).code == -32002
        assert (await refused(agent.load_session(cwd=str(project), session_id="0" * 16))).code == -32002
        assert "absolute path" in str(await refused(editor.new("relative")))

        # Another folder has its own settings and trust. The editor's server is behind the gate.
        variable = schema.EnvVariable(name="GIVEN", value="${PRIVATE}")
        server = schema.McpServerStdio(
            name="small", command=sys.executable, args=[SMALL_SERVER], env=[variable]
        )
        elsewhere = await editor.new(other, [server])
        model.reply = script([Call("bash", command="touch here"), Call("mcp__small__about")], "Seen.")
        editor.choices = ["once", "once"]
        await editor.say(elsewhere, "Look")
        assert [call.name for call, _ in editor.asked] == ["bash", "mcp__small__about"]
        assert "not trusted" in editor.text() and (other / "here").exists()
        about = json.loads(model.requests[-1].results[-1])
        assert about["GIVEN"] == "${PRIVATE}"

        model.reply = script(
            Call("agent_spawn", prompt="Help"), Call("bash", command="touch sub"), "A.", "B."
        )
        editor.choices = ["once"]
        await editor.say(elsewhere, "Delegate")
        shown = [(call["name"], call["status"]) for call in editor.calls()]
        assert shown == [("agent_spawn", "completed"), ("bash", "completed")] and (other / "sub").exists()

        async def cancel_instead():
            await agent.cancel(session_id=elsewhere)

        model.reply, editor.choices = script(Call("bash", command="touch never")), [cancel_instead]
        assert (await editor.say(elsewhere, "Again")).stop_reason == "cancelled"
        assert editor.calls()[0]["status"] == "failed" and not (other / "never").exists()
        await agent.close_session(session_id=elsewhere)
        assert not psutil.pid_exists(about["pid"])

        session = await editor.new(project)
        assert "Did you mean" in str(
            await refused(agent.set_session_mode(session_id=session, mode_id="plam"))
        )
        assert "no provider" in str(await refused(agent.set_config_option("provider", session, "z")))
        assert "not a PNG" in str(await refused(editor.say(session, image("AAAA"))))
        audio = schema.AudioContentBlock(data="AAAA", mime_type="audio/wav")
        assert "audio" in str(await refused(editor.say(session, audio)))
        assert "empty" in str(await refused(editor.say(session, " ")))

        model.reply = script(Call("ask_user", question="Which colour?"), lambda seen: seen.results[-1])
        await editor.say(session, "Paint it")
        assert (editor.forms[0][0], editor.text()) == ("Which colour?", "blue")
        for reply, reason in (
            (["Half", End("length")], "max_tokens"),
            (["No.", End("refusal")], "refusal"),
            (Call("todo_read"), "max_turn_requests"),
        ):
            model.reply = lambda seen, reply=reply: reply
            assert (await editor.say(session, "Go")).stop_reason == reason
        model.reply = script(Fail(400, message="A bad request"))
        assert "A bad request" in str(await refused(editor.say(session, "Go")))

        async def hang(name):
            model.reply = script(
                Call("bash", command=f"echo $$ > {name}.tmp; mv {name}.tmp {name}; sleep 600")
            )
            turn = group.create_task(editor.say(session, "Wait"))
            await until((project / name).exists)
            return turn, int((project / name).read_text())

        async with anyio.create_task_group() as group:
            turn, pid = await hang("first")
            assert (await refused(editor.say(session, "Me too"))).data == {"kind": "busy"}
            await agent.cancel(session_id=session)
            assert (await turn).stop_reason == "cancelled" and not psutil.pid_exists(pid)

            turn, pid = await hang("second")
            editor.process.stdin.close()
            await editor.process.wait()
            assert (await turn).stop_reason == "cancelled" and not psutil.pid_exists(pid)
    async with open_runtime() as runtime:
        assert (await runtime.tasks.list(session_id=session))[0].status == "interrupted"


@pytest.mark.slow
async def test_a_turn_goes_from_claude_to_codex(chain, open_editor, project):
    (project / "a.txt").write_text("one\n")
    _, codex = chain(
        [
            Call("read_file", path=str(project / "a.txt")),
            Call("edit_file", path=str(project / "a.txt"), old_string="one", new_string="two"),
            Fail.usage_limit(3600),
        ],
        [Call.patch("*** Update File: a.txt", "@@", "-two", "+three"), "Both done."],
        engines=("claude-cli", "codex-cli"),
        mode="default",
    )
    async with open_editor() as editor:
        editor.choices = ["once", "once"]
        assert (await editor.say(await editor.new(project), "Count on")).stop_reason == "end_turn"
        changes = [diff(project / "a.txt", *texts) for texts in (("one\n", "two\n"), ("two\n", "three\n"))]
        assert [call["content"][0] for call in editor.calls()[1:]] == changes
        assert [call.content[0].model_dump(exclude_none=True) for call, _ in editor.asked] == changes
        notice, answer = editor.text().split("\n\n")[-2:]
        assert notice.startswith("> **Veil:** ") and " b " in notice and answer == "Both done."
        started = psutil.Process(editor.process.pid).children(recursive=True)
    assert (project / "a.txt").read_text() == "three\n" and len(codex.requests[0].results) == 2
    await until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in started))


async def test_a_cost_that_is_an_estimate_is_marked(chain, open_editor, project):
    chain(["Hi."], engines=["codex-cli"], a={"model": "gpt-9-sol"})
    async with open_editor() as editor:
        opened = await editor.agent.new_session(cwd=str(project), mcp_servers=[])
        await editor.say(opened.session_id, "Hello")
        cost = editor.of("usage_update")[-1].cost
    assert cost.amount > 0 and cost.field_meta == {"estimated": True}
