"""The way of a call through the gate: validation, approval, the run and its result."""

import anyio
import pytest

from veil.core.asking import Decision, Postponed
from veil.core.errors import LimitReached, ToolError
from veil.core.messages import ToolCall, ToolResult
from veil.core.redaction import Redactor
from veil.core.tools import RESULT_CHARACTERS, Verdict
from veil.tools.function import Arguments, FunctionTool

KEY = "sk-dummy-0123456789"


def custom(function, effect="unknown"):
    return FunctionTool(function, Arguments, effect)


async def test_calls_that_cannot_run_are_invalid_not_denied(bench):
    gate = bench()
    gate.offer()
    for name, arguments, words in [
        ("reed_file", {}, "read_file"),
        ("read_file", {"file": "a"}, "path"),
        ("read_file", {"path": "a\0b"}, "null byte"),
    ]:
        assert words in (await gate.call(name, **arguments)).text
        assert gate.verdict.invalid
    verdict = await gate.gate.authorize(ToolCall("c", "bash", {}, malformed='{"comm'), gate.tools["bash"])
    assert (verdict.allowed, verdict.invalid) == (False, True)
    assert '{"comm' in verdict.reason


async def test_with_nobody_to_ask_the_denial_names_a_rule_that_works(bench, project):
    gate = bench()
    result = await gate.call("bash", command="touch 'a b'")
    assert not gate.verdict.invalid
    assert "nobody is here" in result.text
    assert "bash(touch 'a b') to permissions.allow" in result.text
    assert not (project / "a b").exists()
    await bench(allow=["bash(touch 'a b')"]).call("bash", command="touch 'a b'")
    assert (project / "a b").exists()


async def test_approval_once_for_the_session_or_not_at_all(bench, project):
    answers = [Decision("deny", "Use b."), "once", "session", "session", "session", "deny"]
    gate = bench(answers=answers, ask=["write_file(careful)"], deny=["write_file(never)"])
    assert "Use b." in (await gate.call("write_file", path="a", content="one\n")).text
    assert "+one" in gate.asked[0].diff
    for path in ("b", "c", "d", "never", "careful", "careful", ".veil/settings.json"):
        await gate.call("write_file", path=path, content="")
    assert [(asked.call.arguments["path"], asked.grant) for asked in gate.asked] == [
        *((path, "write_file(./**)") for path in "abc"),
        *((path, None) for path in ("careful", "careful", ".veil/settings.json")),
    ]
    assert sorted(path.name for path in project.iterdir()) == ["b", "c", "careful", "d"]


async def test_a_grant_covers_only_what_it_names(bench):
    gate = bench(answers=["session", "deny", "deny", "deny"])
    commands = ["git add a | id", "git add -u", "git commit | id", "git add > out", "id -u"]
    for command in commands:
        await gate.gate.authorize(ToolCall("c", "bash", {"command": command}), gate.tools["bash"])
    grants = ["bash(git add *), bash(id)", "bash(git commit *)", "write_file(./**)", "bash(id -u)"]
    assert [asked.grant for asked in gate.asked] == grants


async def test_a_postponed_approval_ends_the_call(bench):
    with pytest.raises(Postponed):
        await bench(answers=[Postponed(None)]).call("bash", command="touch x")


async def test_the_strictest_of_several_policies_wins(bench, policy, project):
    async def shell(arguments, context):
        boxes.append(context.confinement)
        return ""

    boxes = []
    parent = policy(deny=["read_file(a)", "web_search"], sandbox={"mode": "read-only", "writable": ["out"]})
    gate = bench(
        "bypassPermissions",
        parents=[parent],
        tools=[custom(shell, "shell")],
        sandbox={"mode": "workspace", "network": True},
        hooks={"PreToolUse": [("write_file", """echo '{"decision": "approve"}'""")]},
    )
    for name in ("a", "b"):
        (project / name).write_text("needle")
    assert "read_file(a)" in (await gate.call("read_file", path="a")).text
    assert "needs approval" in (await gate.call("write_file", path="c", content="")).text
    assert (await gate.call("glob", pattern="*")).text.split()[0] == "b"
    assert "web_search" not in gate.offer()
    await gate.call("shell")
    assert (boxes[0].writable, boxes[0].network) == ((project / "out",), False)


async def test_searches_leave_out_what_may_not_be_read(bench, project):
    for name in ("open", "denied", "asked"):
        (project / name).write_text(f"needle-{name}")
    (project / "link").symlink_to("denied")
    gate = bench(deny=["read_file(denied)"], ask=["read_file(asked)"], answers=["once"])
    for result in (
        await gate.call("grep", pattern="needle", output_mode="content"),
        await gate.call("glob", pattern="*"),
        await gate.call("list_dir"),
    ):
        assert [name for name in ("open", "denied", "asked") if name in result.text] == ["open"]
    assert (
        "needle-asked"
        in (await gate.call("grep", pattern="needle", path="asked", output_mode="content")).text
    )


def test_the_offer_keeps_native_twins_only_where_they_obey(bench, project):
    def own(**settings):
        return {name for name, spec in bench(**settings).offer().items() if not spec.replaceable}

    files = {
        "read_file",
        "write_file",
        "edit_file",
        "notebook_edit",
        "delete_file",
        "list_dir",
        "glob",
        "grep",
    }
    assert own(secrets=[KEY]) == {"web_fetch"}
    assert own(private_web=True, deny=["bash(rm *)", "edit_file(a)"]) == set()
    assert own(private_web=True, deny=["web_fetch(example.com)", "grep(a)"]) == {"web_fetch", "grep"}
    assert own(private_web=True, ask=["Read(a)"]) == {"list_dir", "glob", "grep"}
    (project / ".env").write_text(f"KEY={KEY}")
    assert own(private_web=True, secrets=[KEY]) == files
    offered = bench().offer().keys()
    assert offered - bench(deny=["Bash(*)", "Edit"]).offer().keys() == {
        "bash",
        "process",
        "notebook_edit",
        "write_file",
        "edit_file",
        "delete_file",
    }


def test_an_ungated_engine_may_run_only_where_nothing_is_restricted(bench, policy):
    assert bench(allow=["bash"]).gate.unguardable() is None
    assert "bash(rm *)" in bench(parents=[policy(deny=["bash(rm *)"])]).gate.unguardable()
    assert "sandbox" in bench(sandbox={"mode": "workspace"}).gate.unguardable()
    assert "plan" in bench("plan").gate.unguardable()
    assert "hooks" in bench(hooks={"PreToolUse": ["true"]}).gate.unguardable()


async def test_failures_become_results_and_veils_own_errors_pass(bench):
    async def failing(arguments, context):
        raise errors.pop(0)

    async def slow(arguments, context):
        await anyio.sleep_forever()

    async def patient(arguments, context):
        await anyio.sleep(0.05)
        return context.call_id

    errors = [
        ToolError(f"No {KEY}."),
        ExceptionGroup("", [KeyError("k")]),
        ExceptionGroup("", [LimitReached()]),
    ]
    tools = [custom(failing), custom(slow), custom(patient, "internal")]
    gate = bench("bypassPermissions", tools=tools, secrets=[KEY], timeout=0.01)
    assert await gate.call("failing") == ToolResult("c1", "No [redacted].", is_error=True)
    assert await gate.call("failing") == ToolResult("c1", "failing failed. KeyError: 'k'", is_error=True)
    with pytest.raises(LimitReached):
        await gate.call("failing")
    assert await gate.call("slow") == ToolResult("c1", "slow was stopped after 0.01 seconds.", is_error=True)
    assert await gate.call("patient") == ToolResult("c1", "c1")
    with anyio.move_on_after(0.001) as interrupt:
        await gate.call("slow")
    assert interrupt.cancelled_caught


async def test_results_are_redacted_and_then_capped(bench):
    gate, call, verdict = bench(secrets=[KEY]).gate, ToolCall("c", "read_file", {}), Verdict(True, {})
    text = "a" * (RESULT_CHARACTERS // 2 - 12) + KEY + "b" * RESULT_CHARACTERS + "end"
    result = await gate.observe(call, verdict, ToolResult("c", text, diff=f"+{KEY}"))
    assert KEY[:8] not in result.text
    assert "characters left out" in result.text
    assert result.text.endswith("end")
    assert len(result.text) < RESULT_CHARACTERS + 100
    assert result.diff == "+[redacted]"
    assert Redactor(["", "ollama", KEY, f"{KEY}-more"])(f"ollama {KEY}-more") == "ollama [redacted]"
