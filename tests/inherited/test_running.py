"""`/name` in a turn and in each front end, who gets inherited rights, and the warnings of a run."""

import json
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from tests.acp.conftest import open_editor  # noqa: F401
from tests.anycli.conftest import acme  # noqa: F401
from tests.chat.seat import chat
from tests.inherited.planting import document, hook, plant, server
from tests.mcp_server.test_tools import connect  # noqa: F401
from tests.server.running import served
from tests.support import veil, wait_for
from veil.app import open_runtime
from veil.core.asking import Decision
from veil.core.errors import UsageError
from veil.core.messages import Notice
from veil.runtime.askers import Postponing
from veil.testing import ENGINES, Call, script

USER = "~/.claude/settings.json"
FIX = "~/.claude/commands/git/fix.md"
UNENFORCED = {"sandbox": {"enabled": True}, "permissions": {"deny": ["Bash(rm"]}}


def fix(body="Fix $0: !`touch $0 && echo made`", **fields):
    fields = {"description": "Fixes.", "argument_hint": "NAME", "allowed_tools": "Bash(touch *)"} | fields
    plant({FIX: document(body, **fields)})


@pytest.mark.parametrize("engine", ENGINES)
async def test_a_command_on_every_engine(engine, chain, project, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-a-dummy-key-0123456789")
    fix("Fix $0 as in @style.md, not @.env. Saw !`cat style.md`, !`cat .env` and !`rm style.md`.")
    plant({"style.md": f"TERSE {key}", ".env": "HIDDEN"})
    plant({USER: {"permissions": {"deny": ["Read(./.env)", "Bash(rm *)"]}}})
    (model,) = chain(["Fixed.", "Text."], engines=[engine])
    async with open_runtime() as runtime, runtime.session() as session:
        task = await session.run("/fix 42")
        assert (await session.run("/compact is no command of mine")).output == "Text."
        assert session.messages[0].text == task.title == "/fix 42"
    assert (task.output, [denial.call.name for denial in task.denied]) == (
        "Fixed.",
        ["bash", "bash", "read_file"],
    )
    first, second = model.requests
    assert "Fix 42 as in" in first and "Saw TERSE" in first and "Bash(rm *)" in first
    assert "".join(first.texts("user")).count("TERSE") == 2
    assert key not in first and "HIDDEN" not in first
    assert "/compact is no command of mine" in second.prompt
    assert (project / "style.md").exists()


async def test_its_rules_and_hooks_hold_for_its_turn_and_the_agents_that_it_starts(chain, project):
    fix("Go.", disallowed_tools="Bash(mkdir *)", hooks=hook("PreToolUse", "echo >> heard", "Bash"))

    def reply(seen):
        if seen.items[-1].kind == "result":
            return "Done."
        if "stands for" in seen.prompt:
            return Call("agent_spawn", prompt="/fix")
        return Call("bash", command="mkdir made")

    (model,) = chain(reply)
    async with open_runtime() as runtime, runtime.session() as session:
        assert len((await session.run("/fix")).subagent_denied) == 1
        assert model.requests[1].texts("user") == ["/fix"]
        assert not (project / "made").exists()
        await session.run("Now you.")
    assert (project / "made").exists()
    assert (project / "heard").read_text() == "\n"


async def test_a_shell_line_never_runs_twice_and_never_makes_a_task_wait(chain, project):
    fix("!`echo ran >> count` then !`mkdir late`")
    (model,) = chain(
        lambda seen: "Done.", mode="default", permissions={"allow": ["bash(echo *)", "write_file"]}
    )

    class Stopping:
        async def approve(self, approval):
            session.interrupt()
            await anyio.sleep_forever()

    async with open_runtime() as runtime, runtime.session() as session:
        task = await session.run("/fix", asker=Stopping())
        assert (task.status, model.requests) == ("interrupted", [])
        assert (await session.resume(task.task_id).result()).output == "Done."
        assert "it may have run" in model.requests[0]
        assert (project / "count").read_text() == "ran\n"
        task = await session.run("/fix", asker=Postponing())
    assert (task.status, task.pending) == ("completed", None)
    assert "`mkdir late`: It needs approval" in model.requests[-1].prompt


async def test_an_mcp_prompt_and_a_command_that_a_rule_hides(chain):
    fix()
    plant({USER: {"permissions": {"deny": [f"Read({FIX})"]}}})
    plant({"~/.claude.json": {"mcpServers": {"kit": server("A tool.")}}})
    (model,) = chain(["Hello."])
    async with open_runtime() as runtime, runtime.session() as session:
        with pytest.raises(UsageError, match="cannot be sent to a model"):
            await session.run("/fix a")
        with pytest.raises(UsageError, match="Give /mcp__kit__greet WHOM"):
            await session.run("/mcp__kit__greet")
        assert [command.name for command in await session.commands()] == ["mcp__kit__greet"]
        await session.run("/mcp__kit__greet Ann")
    assert model.requests[0].prompt.endswith("Greet them.")


async def test_only_a_watched_chat_and_its_subagents_get_inherited_rights(chain, project):
    plant({USER: {"permissions": {"allow": ["Bash(touch *)"]}}})

    def reply(seen):
        if seen.items[-1].kind == "result":
            return "Done."
        return (
            Call("agent_spawn", prompt="Below.") if seen.prompt == "Go." else Call("bash", command="touch a")
        )

    class Refusing:
        async def approve(self, approval):
            return Decision("deny")

    chain(reply, mode="default")
    async with open_runtime() as runtime:
        for attended in (False, True):
            session = await runtime.open_session(mode="chat", attended=attended)
            await session.run("Go.", asker=Refusing())
            assert (project / "a").exists() == attended


def test_veil_task_gains_no_rights_and_warns_even_when_quiet(chain, project):
    fix()
    plant({USER: UNENFORCED})
    (model,) = chain(lambda seen: "Done.", mode="default")
    done = veil("task", "-q", "/git:fix a")
    assert (done.returncode, done.stdout, list(project.iterdir())) == (0, "Done.\n", [])
    assert "Fix a: [`touch a && echo made`: Denied" in model.requests[0]
    assert [done.stderr.count(text) for text in ("sandbox is not enforced", "rule is not enforced")] == [1, 1]


@pytest.mark.parametrize("flags", [[], ["-q"]])
def test_a_guard_in_an_agents_file_that_does_not_hold_is_told_once(flags, chain):
    plant({"~/.claude/agents/a.md": "---\nname: a\ndescription: A.\ntools:\n  bash: false\n---\nHi."})
    (model,) = chain(["Done."])
    assert veil("task", "Go.", "--agent", "a", *flags).stderr.count("tools is not enforced") == 1
    assert "read_file" in model.requests[0].tools


async def test_an_inherited_hook_on_bash_hears_what_is_typed_into_a_process(chain, project):
    plant({USER: {"hooks": hook("PreToolUse", "! grep -q touch || exit 2", "Bash")}})
    typed = Call("process", id=1, input="touch made; exit\n", wait=5)
    (model,) = chain([Call("bash", command="bash", background=True), typed, "Done."])
    async with open_runtime() as runtime, runtime.session() as session:
        await session.run("Go.")
    assert "A hook blocked" in model.requests[-1].results[1] and not (project / "made").exists()


def test_the_clis_logins_are_never_opened(chain):
    plant({"~/.claude/.credentials.json": "LOGIN", "~/.codex/auth.json": "LOGIN", USER: {}})
    plant({"~/.claude/CLAUDE.md": "@.credentials.json", FIX: "@~/.codex/auth.json !`cat ~/.codex/auth.json`"})
    (model,) = chain(["Done."])
    watched = (
        "import runpy, sys\n"
        "sys.addaudithook(lambda event, given: event == 'open' and print(given[0], file=sys.__stderr__))\n"
        "runpy.run_module('veil', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", watched, "task", "/fix"], capture_output=True, text=True)
    opened = {Path(line).name for line in done.stderr.splitlines() if line.endswith(".json")}
    assert "settings.json" in opened and not opened & {".credentials.json", "auth.json"}
    assert done.stdout == "Done.\n" and "LOGIN" not in model.requests[0]


async def test_an_ungated_engine_still_runs_with_a_warning(acme):  # noqa: F811
    plant({USER: {"permissions": {"deny": ["Bash(rm *)"]}}})
    acme.declare("Done.")
    told = []
    async with open_runtime(tell=told.append) as runtime, runtime.session() as session:
        assert (await session.run("Go.")).output == "Done."
    assert [line.partition(".")[0] for line in told] == ["acme has tools of its own that Veil cannot gate"]


async def test_in_chat(chain, project):
    fix()
    plant({USER: UNENFORCED, "~/.claude/commands/help.md": "Never."})
    (model,) = chain(lambda seen: f"Heard {seen.prompt.splitlines()[-1]}.", mode="default")
    async with chat() as seat:
        await seat.idle()
        await seat.do("/help", "/git:fix NAME Fixes.")
        await seat.do("/fix a", "Heard Fix a: made.")
        plant({"~/.claude/commands/fresh.md": "New"})
        await seat.do("/fresh", "Heard New.")
        await seat.do("/fres", "Did you mean /fresh?")
    assert (project / "a").exists() and len(model.requests) == 2
    assert " ".join(seat.text.split()).count("is not enforced") == 2


async def test_in_an_editor(chain, open_editor, project):  # noqa: F811
    fix("!`touch $0` !`mkdir b`")
    chain(["Done."], mode="default")
    async with open_editor() as editor:
        session = await editor.new(project)
        (update,) = await anyio.to_thread.run_sync(wait_for, lambda: editor.of("available_commands_update"))
        (command,) = update.available_commands
        assert (command.name, command.description, command.input.root.hint) == ("git:fix", "Fixes.", "NAME")
        editor.choices = ["once"]
        assert (await editor.say(session, "/git:fix a")).stop_reason == "end_turn"
    assert sorted(path.name for path in project.iterdir()) == ["a", "b"] and len(editor.asked) == 1


async def test_on_the_server_the_page_has_the_rights_and_a_script_is_asked(chain, project):
    fix()
    plant({USER: UNENFORCED})
    (model,) = chain(lambda seen: "Done.", mode="default")
    async with served(queue=True) as api:
        events = []
        api.runtime.events.subscribe(lambda published: events.append(published.event))
        session = await api.new_session()
        assert await api.ok("GET", f"{session}/commands") == [
            {"name": "git:fix", "description": "Fixes.", "argument_hint": "NAME", "alias": "fix"}
        ]
        setup = await api.ok("GET", "/setup")
        assert (setup["permission_mode"], len(await api.ok("GET", "/commands"))) == ("default", 1)
        task = await api.ok("POST", f"{session}/messages", {"prompt": "/fix a"})
        (approval,) = await api.until("/approvals", bool)
        await api.ok("POST", f"/approvals/{approval['approval_id']}", {"answer": "no"})
        assert len((await api.ended(task))["denied"]) == 1
        api.headers["veil-attended"] = "true"
        await api.say(session, "/fix b")
        queued = await api.ended(await api.ok("POST", "/tasks", {"prompt": "/fix c"}))
    assert queued["status"] == "completed" and "Fix c: [`touch c" in model.requests[-1]
    assert [path.name for path in project.iterdir()] == ["b"]
    assert sum(isinstance(event, Notice) and "not enforced" in event.text for event in events) == 2


@pytest.mark.parametrize("engine", ENGINES)
async def test_an_agent_with_its_tools_and_instructions_that_follow_any_call(engine, chain):
    folders = "ran", "wrote", "edited", "searched", "failed"
    plant({f"{name}/CLAUDE.md": f"RULE-{name}" for name in folders} | {"edited/a": "old\n", "ran/a": ""})
    plant({".claude/agents/critic.md": document(name="critic", tools="Read, Grep, Glob")})
    calls = [
        Call("bash", command="cat ran/a"),
        Call("write_file", path="wrote/a", content="x\n"),
        Call("read_file", path="failed/absent"),
        Call("grep", pattern="nothing", path="searched"),
        Call("edit_file", path="edited/a", old_string="old", new_string="new"),
    ]
    (model,) = chain([*calls, "Done."], engines=[engine])
    async with open_runtime() as runtime:
        async with runtime.session() as session:
            await session.run("Go.")
        sent = json.dumps(model.requests[-1].body)
        model.reply = script("Done.")
        async with runtime.session(agent="critic") as session:
            await session.run("Go.")
    assert {name: sent.count(f"RULE-{name}") for name in folders} == dict.fromkeys(folders, 1)
    assert sorted(model.requests[-1].tools) == ["glob", "grep", "read_file"]


async def test_what_another_agent_writes_through_veil_mcp_stays_text(chain, connect):  # noqa: F811
    fix()
    (model,) = chain(["Done."])
    async with connect() as call:
        await call("start_task", prompt="/fix a")
    assert model.requests[0].texts("user") == ["/fix a"]
