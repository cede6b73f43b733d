"""One policy on the three real engines, through the whole runtime."""

import json

import pytest

from tests.support import configure
from veil.app import open_runtime
from veil.core.asking import Decision
from veil.runtime import asides
from veil.testing import ENGINES, Call, Fail, ScriptedModel, script

KEY = "sk-dummy-0123456789abcdef"

every_engine = pytest.mark.parametrize("engine", ENGINES)


def hook(command, matcher=""):
    return {"matcher": matcher, "hooks": [{"type": "command", "command": command}]}


async def run(prompt="Go.", **options):
    async with open_runtime() as runtime, runtime.session() as session:
        return await session.run(prompt, **options)


def stored(home):
    return b"".join(path.read_bytes() for path in (home / ".veil").glob("veil.db*"))


class User:
    def __init__(self, *answers):
        self.answers, self.asked = list(answers), []

    async def approve(self, request):
        self.asked.append(request)
        return self.answers.pop(0)

    ask = approve


async def test_denials_hold_on_each_engine_of_a_failover(project):
    (project / "kept.lock").write_text("old\n")

    def attempts(engine):
        """With the engine's own tools, where it has any. The last one breaks no rule."""
        paths = ["marker.lock", ".veil/settings.json", "crash.txt", engine]
        if engine == "codex-cli":
            edit = Call.patch("*** Update File: kept.lock", "@@", "-old", "+new")
            writes = [Call.patch(f"*** Add File: {path}", "+{}") for path in paths]
        else:
            edit = Call("edit_file", path="kept.lock", old_string="old", new_string="new")
            writes = [Call("write_file", path=path, content="{}\n") for path in paths]
        return [Call("bash", command="true && env touch marker"), edit, *writes]

    first, second, third = map(attempts, ENGINES)
    with ScriptedModel(
        script(first, Fail.usage_limit(), second, Fail.usage_limit(), third, "Done.")
    ) as model:
        configure(
            providers={engine: model.provider(engine) for engine in ENGINES},
            permissions={"deny": ["bash(touch *)", "Edit(*.lock)"]},
            hooks={"PreToolUse": [hook("! grep -q crash.txt")]},
        )
        task = await run()
    assert (task.status, [attempt.provider for attempt in task.attempts]) == ("completed", list(ENGINES))
    assert model.requests[2].offered("write_file") == "Write"
    assert sorted(path.name for path in project.iterdir()) == sorted([*ENGINES, "kept.lock"])
    assert (project / "kept.lock").read_text() == "old\n"
    causes = ["bash(touch *)", "Edit(*.lock)", "Edit(*.lock)", "nobody is here", "failed with status 1"] * 3
    assert len(task.denied) == len(causes)
    for cause in causes:
        assert sum(cause in denial.reason for denial in task.denied) == causes.count(cause)
    for denial in task.denied:
        assert denial.reason in model.requests[-1]


@every_engine
async def test_a_denied_file_reaches_neither_the_model_nor_the_store(engine, project, home):
    (project / "vault.txt").write_text("needle hunter2\n")
    (project / "open.txt").write_text("needle in the open\n")
    (project / "link.txt").symlink_to("vault.txt")
    searches = [
        Call("grep", pattern="needle", output_mode="content"),
        Call("glob", pattern="*.txt"),
        Call("list_dir"),
    ]
    reads = [
        Call("read_file", path="link.txt"),
        Call("bash", command="cat vault.txt"),
        Call("edit_file", path="vault.txt", old_string="needle", new_string="pin"),
    ]
    native = {
        "openai": [],
        "claude-cli": [
            Call("Grep", pattern="needle", output_mode="content"),
            Call("Read", file_path="vault.txt"),
        ],
        "codex-cli": [Call.patch("*** Update File: vault.txt", "*** Move to: moved", "@@", "+more")],
    }[engine]
    with ScriptedModel(script(searches, reads + native, "Done.")) as model:
        configure(providers={"p": model.provider(engine)}, permissions={"deny": ["Read(./vault.txt)"]})
        task = await run()
    assert (task.status, len(task.denied) >= len(reads)) == ("completed", True)
    for result in model.requests[1].results:
        assert "open.txt" in result
        assert "vault" not in result
    assert "hunter2" not in json.dumps(model.requests[-1].body)
    assert b"hunter2" not in stored(home)
    assert (project / "vault.txt").read_text() == "needle hunter2\n"


@every_engine
async def test_approvals_and_questions_reach_the_user(engine, project):
    user = User(Decision("deny", "Call it b."), Decision("session"), Decision("once"), "Teal.")
    calls = [
        *(Call("write_file", path=name, content=f"{name}\n") for name in "abc"),
        Call("bash", command="mkdir d"),
        Call("ask_user", question="Which colour?", options=["Red", "Blue"]),
    ]
    with ScriptedModel(script(*calls, "Done.")) as model:
        configure("default", providers={"p": model.provider(engine)})
        task = await run(asker=user)
    assert (task.status, len(task.denied)) == ("completed", 1)
    assert sorted(path.name for path in project.iterdir()) == ["b", "c", "d"]
    refused, granted, command, question = user.asked
    assert "+a" in refused.diff
    assert (granted.grant, command.grant) == ("write_file(./**)", "bash(mkdir *)")
    assert (question.text, question.options) == ("Which colour?", ("Red", "Blue"))
    assert "Call it b." in model.requests[1]
    assert "Teal." in model.requests[-1].results[-1]


@every_engine
async def test_a_providers_key_is_kept_from_tools_models_and_the_store(engine, project, home, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", KEY)
    (project / "notes.txt").write_text(f"key: {KEY}\n")
    calls = [Call("bash", command="env > tool.env; cat notes.txt"), Call("read_file", path="notes.txt")]
    with ScriptedModel(script(calls, "Done.")) as model:
        configure(
            providers={"p": model.provider(engine, api_key="${MY_TOKEN}")},
            hooks={"PostToolUse": [hook("(env; cat) >> hook.env")]},
        )
        task = await run()
    assert task.status == "completed"
    assert ["key: [redacted]" in result for result in model.requests[-1].results] == [True, True]
    for name in ("tool.env", "hook.env"):
        assert "PATH=" in (project / name).read_text()
        assert KEY not in (project / name).read_text()
    assert not any(KEY in json.dumps(seen.body) for seen in model.requests)
    assert b"key: [redacted]" in stored(home)
    assert KEY.encode() not in stored(home)


@every_engine
async def test_hooks_fire_alike(engine, project):
    def context(text, **more):
        return f"echo '{json.dumps({'hookSpecificOutput': {'additionalContext': text, **more}})}'"

    more = {
        "SessionStart": [hook("echo from-start")],
        "UserPromptSubmit": [hook("grep -q forbidden && exit 2; echo from-prompt")],
        "PreToolUse": [hook(context("from-pre", updatedInput={"command": "mkdir rewritten"}), "Bash")],
        "PostToolUse": [hook(context("from-post"), "Write")],
        "PostToolUseFailure": [hook(context("from-failure"))],
        "Stop": [hook("grep -q '\"stop_hook_active\": true' || { echo from-stop >&2; exit 2; }")],
        "PreCompact": [],
        "SessionEnd": [],
    }
    calls = [
        Call("bash", command="mkdir original"),
        Call("write_file", path="a", content="a\n"),
        Call("read_file", path="missing"),
    ]
    with ScriptedModel(script(*calls, "Done.", "Really done.", "A summary.")) as model:
        hooks = {event: [hook("cat >> events"), *groups] for event, groups in more.items()}
        configure(providers={"p": model.provider(engine)}, hooks=hooks)
        async with open_runtime() as runtime, runtime.session() as session:
            task = await session.run("Go.")
            last = model.requests[-1]
            blocked = await session.run("Something forbidden.")
            await asides.compact(session)
    assert (task.output, blocked.status) == ("Really done.", "failed")
    assert sorted(path.name for path in project.iterdir()) == ["a", "events", "rewritten"]
    said = json.dumps(last.body)
    assert [said.count(f"from-{name}") for name in ("start", "prompt", "pre", "post", "failure", "stop")] == [
        1
    ] * 6
    events = [json.loads(line) for line in (project / "events").read_text().splitlines()]
    assert {event["session_id"] for event in events} == {task.session_id}
    assert [f"{event['hook_event_name']} {event.get('tool_name', '')}".strip() for event in events] == [
        "SessionStart",
        "UserPromptSubmit",
        "PreToolUse bash",
        "PostToolUse bash",
        "PreToolUse write_file",
        "PostToolUse write_file",
        "PreToolUse read_file",
        "PostToolUseFailure read_file",
        "Stop",
        "Stop",
        "UserPromptSubmit",
        "PreCompact",
        "SessionEnd",
    ]


async def test_a_subagent_has_start_and_stop_events_of_its_own(project):
    events = ("SessionStart", "Stop", "SubagentStart", "SubagentStop")
    with ScriptedModel(script("Done.")) as model:
        hooks = {event: [hook("cat >> events"), hook("echo wrong >> events", "other")] for event in events}
        configure(providers={"p": model.provider("openai")}, hooks=hooks)
        async with open_runtime() as runtime, runtime.session(mode="subagent") as session:
            await session.run("Go.")
    start, stop = map(json.loads, (project / "events").read_text().splitlines())
    assert (start["hook_event_name"], start["agent_type"]) == ("SubagentStart", "default")
    assert (stop["hook_event_name"], stop["last_assistant_message"]) == ("SubagentStop", "Done.")
