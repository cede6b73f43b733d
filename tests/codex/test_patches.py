"""Codex's own `apply_patch` passes the gate as Veil's file tools."""

import json
import shlex

import pytest

from veil.core.asking import Decision
from veil.testing import Call, script

MOVE = Call.patch("*** Update File: old.txt", "*** Move to: new.txt", "@@", "-two", "+2")


def stored(session):
    return [(call.name, call.arguments) for message in session.messages for call in message.calls]


def hook(event, **output):
    output = json.dumps({"hookSpecificOutput": {"hookEventName": event, **output}})
    return {event: [{"hooks": [{"type": "command", "command": f"echo {shlex.quote(output)}"}]}]}


async def test_a_patch_is_asked_about_and_stored_under_veils_names(model, chat, project):
    class Asker:
        async def approve(self, approval):
            asked.append((approval.call.name, (project / "a.txt").exists()))
            return Decision("once")

    asked = []
    (project / "old.txt").write_text("one\ntwo\n")
    (project / "gone.txt").write_text("bye\n")
    (project / "long.txt").write_text("".join(f"line {number}\n" for number in range(20)))
    edits = ["*** Update File: long.txt", "@@", "-line 0", "+first", "@@", "-line 19", "+last"]
    patch = Call.patch("*** Add File: a.txt", "+é", "*** Delete File: gone.txt", *edits)
    model.reply = script(patch, MOVE, "Done.")
    async with chat(mode="default") as session:
        assert (await session.run("Patch", asker=Asker())).output == "Done."
        calls = stored(session)
        assert [bool(result.diff) for message in session.messages for result in message.results] == [True] * 6
    long = {"path": str(project / "long.txt")}
    assert calls == [
        ("write_file", {"path": str(project / "a.txt"), "content": "é\n"}),
        ("delete_file", {"path": str(project / "gone.txt")}),
        ("edit_file", long | {"old_string": "line 0\nline 1\n", "new_string": "first\nline 1\n"}),
        ("edit_file", long | {"old_string": "line 18\nline 19\n", "new_string": "line 18\nlast\n"}),
        ("write_file", {"path": str(project / "new.txt"), "content": "one\n2\n"}),
        ("delete_file", {"path": str(project / "old.txt")}),
    ]
    assert asked == [(name, index > 3) for index, (name, _) in enumerate(calls)]
    assert sorted(path.name for path in project.glob("*.txt")) == ["a.txt", "long.txt", "new.txt"]


async def test_one_refused_path_stops_the_whole_patch_and_the_model_learns_why(model, chat, project):
    (project / "old.txt").write_text("one\ntwo\n")
    both = Call.patch("*** Add File: a.txt", "+fine", "*** Add File: new.txt", "+denied")
    model.reply = script(both, MOVE, "I may not.")
    async with chat(permissions={"deny": ["write_file(new.txt)"]}) as session:
        task = await session.run("Patch")
        assert [result.is_error for message in session.messages for result in message.results] == [True] * 3
    assert [path.name for path in project.glob("*.txt")] == ["old.txt"]
    assert [denial.call.arguments["path"] for denial in task.denied] == [str(project / "new.txt")] * 2
    assert task.denied[0].reason in model.requests[1]
    assert model.requests[1].texts("user") == ["Patch"]


async def test_a_patch_that_a_hook_rewrites_is_not_applied(model, chat, project):
    rewritten = {"path": "b.txt", "content": "x"}
    model.reply = script(Call.patch("*** Add File: a.txt", "+x"), "Oh.")
    async with chat(hooks=hook("PreToolUse", permissionDecision="allow", updatedInput=rewritten)) as session:
        await session.run("Patch")
    assert list(project.glob("*.txt")) == []
    assert "Use write_file" in model.requests[1]


async def test_what_a_hook_adds_to_a_patchs_result_reaches_the_next_step(model, chat):
    model.reply = script(Call.patch("*** Add File: a.txt", "+x"), "Noted.")
    async with chat(hooks=hook("PostToolUse", additionalContext="The linter objects")) as session:
        await session.run("Patch")
    assert "The linter objects" in model.requests[1]


@pytest.mark.parametrize(
    "settings", [{"provider": {"native_tools": False}}, {"permissions": {"deny": ["read_file"]}}]
)
async def test_where_it_is_not_offered_a_patch_does_nothing(model, chat, project, settings):
    model.reply = script(Call.patch("*** Add File: a.txt", "+x"), "No patches here.")
    async with chat(**settings) as session:
        assert (await session.run("Patch")).status == "completed"
    assert "apply_patch" not in model.requests[0].tools
    assert "write_file" in model.requests[0].tools
    assert not (project / "a.txt").exists()
