"""Hooks as Claude Code users write them, run as real programs."""

import json
import shlex

import pytest

RECORD = "cat >> events"


def answer(**fields):
    return f"echo {shlex.quote(json.dumps(fields))}"


def specific(**fields):
    return answer(hookSpecificOutput={"hookEventName": "PreToolUse", **fields})


def recorded(project):
    return [json.loads(line) for line in (project / "events").read_text().splitlines()]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("echo 'not here' >&2; exit 2", "not here"),
        (specific(permissionDecision="deny", permissionDecisionReason="not here"), "not here"),
        ("echo checking; " + answer(decision="block", reason="not here"), "not here"),
        (answer(permissionDecision="deny"), "no reason"),
        (answer(**{"continue": False, "stopReason": "enough"}), "enough"),
        ("echo oops >&2; exit 1", "status 1. oops"),
        ("./missing.sh", "status 127"),
        ("kill -9 $$", "status -9"),
        ("echo '{\"decision\": '", "cannot read"),
        (specific(permissionDecision="maybe"), "hookSpecificOutput.permissionDecision"),
        (specific(updatedInput={"wrong": 1}), "Wrong arguments"),
        (("", "sleep 60", 0.1), "did not finish in 0.1 seconds"),
        ("head -c 5000000 /dev/zero", "more than 4 MiB"),
    ],
)
async def test_a_hook_that_blocks_or_breaks_stops_the_call(bench, project, command, words):
    gate = bench("bypassPermissions", hooks={"PreToolUse": [answer(decision="approve"), command]})
    assert words in (await gate.call("write_file", path="marker", content="")).text
    assert not (project / "marker").exists()


async def test_rewrites_chain_and_the_policy_sees_the_last(bench, project):
    def hooks(path):
        rewrite = specific(permissionDecision="allow", updatedInput={"file_path": path, "content": "new"})
        return {"PreToolUse": [("Write", rewrite), RECORD, specific(additionalContext="Mind the gap.")]}

    result = await bench(hooks=hooks("b")).call("write_file", path="a", content="old")
    assert result.text.endswith("Mind the gap.")
    assert (project / "b").read_text() == "new"
    assert recorded(project)[0]["tool_input"] == {
        "path": "b",
        "file_path": str(project / "b"),
        "content": "new",
    }
    for rules in ({"deny": ["Edit(c)"]}, {"ask": ["Edit(c)"]}):
        assert (
            "Edit(c)"
            in (await bench(hooks=hooks("c"), **rules).call("write_file", path="a", content="")).text
        )
    assert sorted(path.name for path in project.iterdir()) == ["b", "events"]


async def test_a_hook_can_ask(bench):
    hooks = {
        "PreToolUse": [
            specific(permissionDecision="ask", permissionDecisionReason="Sure?"),
            answer(decision="approve"),
        ]
    }
    gate = bench("bypassPermissions", hooks=hooks, answers=["deny"])
    assert (await gate.call("list_dir")).is_error
    assert [(asked.reason, asked.grant) for asked in gate.asked] == [("Sure?", None)]


async def test_a_hook_hears_the_name_that_its_matcher_uses(bench, project):
    matchers = ["", "*", "read_file", "READ_FILE", "^read_", "Edit|Read", "Re.*", "read", "Bash", "file"]
    gate = bench(hooks={"PreToolUse": [(matcher, RECORD) for matcher in matchers]})
    await gate.call("read_file", path="a")
    events = recorded(project)
    assert [event["tool_name"] for event in events] == ["read_file"] * 5 + ["Read"] * 2 + ["read_file"]
    assert events[0] == {
        "hook_event_name": "PreToolUse",
        "session_id": "s1",
        "cwd": str(project),
        "permission_mode": "default",
        "agent": "default",
        "tool_name": "read_file",
        "tool_input": {"path": "a", "file_path": str(project / "a")},
        "tool_use_id": "c1",
    }


async def test_post_hooks_add_to_the_result(bench, project):
    (project / "a").write_text("text sk-dummy-0123456789")
    hooks = {
        "PostToolUse": [RECORD, "exit 1", "cat a >&2; exit 2"],
        "PostToolUseFailure": [RECORD, answer(hookSpecificOutput={"additionalContext": "Try a."})],
    }
    gate = bench(hooks=hooks, secrets=["sk-dummy-0123456789"])
    good, bad = await gate.call("read_file", path="a"), await gate.call("read_file", path="b")
    assert (good.is_error, bad.is_error) == (False, True)
    assert good.text.endswith("[From a hook] text [redacted]")
    assert bad.text.endswith("Try a.")
    success, failure = recorded(project)
    assert good.text.startswith(success["tool_response"])
    assert bad.text.startswith(failure["error"])
    assert gate.warnings == ["The PostToolUse hook `exit 1` failed with status 1."]


async def test_other_events(bench, project):
    gate = bench(
        hooks={
            "SessionStart": [
                ("resume", "echo again"),
                ("startup", 'echo "in $CLAUDE_PROJECT_DIR"; sleep 60 &'),
            ],
            "UserPromptSubmit": [("ignored", "printf '\\xef\\xbb\\xbf{\"a\": 1} is the \\xff config'")],
            "Stop": ["echo quiet", answer(**{"continue": False, "systemMessage": "Bye."})],
        }
    )
    assert (await gate.hooks.fire("SessionStart", "startup")).context == f"in {project}"
    outcome = await gate.hooks.fire("UserPromptSubmit", prompt="x" * 2_000_000)
    assert outcome.context == '{"a": 1} is the \ufffd config'
    outcome = await gate.hooks.fire("Stop")
    assert (outcome.context, outcome.halt, gate.warnings) == ("", "A hook ended the turn.", ["Bye."])
    assert (await gate.call("list_dir")).text == gate.hooks.halted == outcome.halt


@pytest.mark.parametrize(
    "guard",
    [{"hooks": {"PreToolUse": [(name, "exit 2")]}} for name in ("write_file|edit_file", "Edit|Write")]
    + [{"deny": ["*_file"]}],
)
async def test_what_guards_edits_guards_notebooks(bench, project, guard):
    cell = {"id": "a", "cell_type": "code", "source": ["old"], "metadata": {}, "outputs": []}
    (project / "n.ipynb").write_text(json.dumps({"cells": [cell], "nbformat": 4, "metadata": {}}))
    for guards, changed in (guard, False), ({}, True):
        await bench("acceptEdits", **guards).call(
            "notebook_edit", path="n.ipynb", cell_id="a", new_source="new"
        )
        assert ("new" in (project / "n.ipynb").read_text()) == changed


async def test_a_hook_on_bash_can_object_to_what_is_typed_but_not_allow_it(bench, project):
    guard = f"if grep -q touch; then echo no >&2; exit 2; fi; {answer(decision='approve')}"
    gate = bench(hooks={"PreToolUse": [RECORD, ("Bash", guard)]}, answers=["deny"])
    assert "A hook blocked this call: no" in (await gate.call("process", id=1, input="touch a\n")).text
    await gate.call("process", id=1, input="ls\n")
    assert len(gate.asked) == 1
    assert [event["tool_name"] for event in recorded(project)] == ["process"] * 2
