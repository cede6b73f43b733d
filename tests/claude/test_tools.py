"""Claude's native tools and Veil's, behind the one gate."""

import asyncio
import base64
import json

import pytest

from tests.claude.support import PIXEL, running
from veil.core.asking import Decision, Postponed
from veil.core.tasks import TurnOptions
from veil.testing import Call, script
from veil.tools.function import Arguments, tool


def stored(session):
    results = {result.call_id: result for message in session.messages for result in message.results}
    return [(call, results[call.id]) for message in session.messages for call in message.calls]


class User:
    def __init__(self, answer):
        self.answer, self.asked = answer, []

    async def approve(self, approval):
        self.asked.append(approval.call)
        return Decision(self.answer, "Not that.")

    async def ask(self, question):
        self.asked.append((question.text, question.options))
        return self.answer


async def test_native_calls_are_stored_under_veils_names_with_their_results(chat, model, project):
    (project / "pixel.png").write_bytes(base64.b64decode(PIXEL.data))
    calls = [
        Call("write_file", path=".git/a.txt", content="one\n"),
        Call("edit_file", path=".git/a.txt", old_string="one", new_string="two"),
        Call("bash", command="cat .git/a.txt; seq 9000").with_id("toolu_real"),
        Call("glob", pattern="*.png"),
        Call("read_file", path="pixel.png"),
        Call("edit_file", path=".git/a.txt", old_string="absent", new_string="x"),
        Call("read_file", path="missing.txt"),
        Call("Monitor", command="touch marker"),
    ]
    model.reply = script(calls[0], calls[1:], "Done.")
    async with chat() as session:
        assert (await session.run("Go")).output == "Done."
    offered = [
        model.requests[0].offered(name) for name in ("read_file", "edit_file", "grep", "bash", "list_dir")
    ]
    assert offered == ["Read", "Edit", "Grep", "Bash", "list_dir"]
    pairs = stored(session)
    assert [call.name for call, _ in pairs] == [call.name for call in calls]
    assert [result.is_error for _, result in pairs] == [False] * 5 + [True] * 3
    _, (_, edit), (call, shell), (_, found), (_, picture), *_ = pairs
    assert "-one\n+two\n" in edit.diff
    assert call.id == "toolu_real" and shell.text.startswith("two\n")
    assert found.text == "pixel.png" and len(picture.images) == 1
    assert {result.text.strip() for _, result in pairs} == {
        text.strip() for text in model.requests[-1].results
    }
    assert not (project / "marker").exists()


async def test_veils_tools_take_claudes_spellings_and_are_stored_under_their_own(chat, model, project):
    (project / "a.txt").write_text("alpha\n")
    calls = [
        Call("read_file", path="a.txt"),
        Call("edit_file", path="a.txt", old_string="alpha", new_string="beta  "),
        Call("write_file", path="b.txt", content="gamma  \n"),
        Call("grep", pattern="BETA", ignore_case=True),
        Call("bash", command=f"cd {project} && sleep 9", timeout=0.2),
        Call("todo_write", todos=[{"content": "Rest", "status": "pending"}]),
    ]
    habit = Call("Grep", {"pattern": "beta", "-n": True, "-A": 1})
    model.reply = script([*calls, habit], "Done.")
    async with chat(claude={"native_tools": False}) as session:
        await session.run("Go")
    first, last = model.requests
    offered = ["Read", "Edit", "Write", "Grep", "Bash", "TodoWrite"]
    assert [first.offered(call.name) for call in calls] == offered
    assert "bash is Bash" in first.system and '"timeout": 200' in json.dumps(last.body["messages"])
    pairs = stored(session)
    assert [Call(call.name, call.arguments) for call, _ in pairs[:-1]] == calls
    assert [result.is_error for _, result in pairs] == [False] * 4 + [True] + [False] * 2
    assert "0.2 seconds" in last.results[4] and (project / "a.txt").read_text() == "beta  \n"


async def test_an_agent_without_a_shell_is_told_of_none(chat, model):
    model.reply = script("Done.")
    async with chat(permissions={"deny": ["bash"]}) as session:
        await session.run("Go")
    (seen,) = model.requests
    assert "bash" not in seen.tools and "PowerShell" not in seen and "Bash" not in seen


async def test_a_notebook_is_edited_by_either_tool(chat, model, project):
    cells = [
        {"id": name, "cell_type": "code", "source": f"{name} = 1", "metadata": {}, "outputs": []}
        for name in "ab"
    ]
    (project / "n.ipynb").write_text(json.dumps({"cells": cells, "metadata": {}, "nbformat": 4}))
    model.reply = script(
        Call("read_file", path="n.ipynb"),
        Call("NotebookEdit", notebook_path="n.ipynb", cell_id="a", new_source="a = 2"),
        Call("edit_file", path="n.ipynb", old_string="b = 1", new_string="b = 2"),
        "Done.",
    )
    async with chat() as session:
        assert (await session.run("Go")).output == "Done."
    assert not any(result.is_error for _, result in stored(session)), stored(session)
    saved = json.loads((project / "n.ipynb").read_text())
    assert ["".join(cell["source"]) for cell in saved["cells"]] == ["a = 2", "b = 2"]
    assert model.requests[-1].results[-1] == "Edited n.ipynb."


async def test_a_hidden_file_stays_hidden_from_claudes_own_editing_tools(chat, model, project):
    (project / ".env").write_text("WORD=plum")
    (project / "link").symlink_to(".env")
    guesses = [Call("edit_file", path=".env", old_string=old, new_string="x") for old in ("WORD=p", "WORD=q")]
    reads = [Call("read_file", path="link"), Call("grep", pattern="WORD")]
    model.reply = script([*guesses, *reads, Call("write_file", path="a.txt", content="x")], "Done.")
    async with chat(permissions={"deny": ["read_file(.env)"]}) as session:
        assert (await session.run("Go")).output == "Done."
    right, wrong, *_ = model.requests[-1].results
    assert right == wrong and "plum" not in model.requests[-1]
    assert (project / ".env").read_text() == "WORD=plum"
    assert "File created successfully" in model.requests[-1].results[-1]  # in Claude Code's own words


async def test_the_gate_judges_the_file_that_the_cli_would_open(chat, model, project, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside" / "private.txt").write_text("private words")
    (project / "a" / "b").mkdir(parents=True)
    (project / "link").symlink_to("a/b")
    calls = [
        Call("write_file", path="marker", content="x"),
        Call("read_file", path="link/../../outside/private.txt"),
        Call("grep", pattern="words", path="link/../../outside"),
        Call("grep", pattern="words", path=f" {tmp_path}/outside"),
        Call("glob", pattern=f"{tmp_path}/outside/*"),
    ]
    model.reply = script([*calls, Call("glob", pattern="../outside/*")], "Done.")
    user = User("deny")
    async with chat(mode="default") as session:
        task = await session.run("Go", asker=user)
    assert len(task.denied) == len(user.asked) == len(calls)
    assert sum("Not that." in text for text in model.requests[-1].results) == len(calls)
    assert not any(
        "private words" in text or "private.txt\n" in f"{text}\n" for text in model.requests[-1].results
    )
    assert not (project / "marker").exists()


async def test_hooks_rewrite_add_context_and_fail_closed(chat, model, project):
    rewrite = {"hookSpecificOutput": {"updatedInput": {"path": "moved.txt", "content": "new"}}}
    (project / "rewrite.json").write_text(json.dumps(rewrite))
    (project / "a.txt").write_text("old")
    hooks = {
        "PreToolUse": [
            {"matcher": "write_file", "hooks": [{"command": "cat rewrite.json"}]},
            {"matcher": "edit_file", "hooks": [{"command": "kill -9 $$"}]},
        ],
        "PostToolUse": [
            {
                "matcher": "write_file",
                "hooks": [{"command": "sleep 0.2; echo linted >moved.txt; echo Mind. >&2; exit 2"}],
            }
        ],
    }
    model.reply = script(
        [
            Call("read_file", path="a.txt"),
            Call("write_file", path="asked.txt", content="x"),
            Call("bash", command="cat moved.txt"),
        ],
        Call("edit_file", path="a.txt", old_string="old", new_string="changed"),
        "Done.",
    )
    async with chat(hooks=hooks) as session:
        task = await session.run("Go")
    assert model.requests[0].offered("write_file") == "Write"
    assert not (project / "asked.txt").exists()
    assert "Mind." in model.requests[1] and "linted" in model.requests[1].results[2]
    assert (project / "a.txt").read_text() == "old" and len(task.denied) == 1


async def test_a_key_in_a_native_result_reaches_neither_the_model_nor_the_store(chat, model, project, home):
    key = "dummy-key-0123456789abcdef"
    (project / "a.txt").write_text(f"key={key}\nrest\n")
    model.reply = script(
        [Call("read_file", path="a.txt"), Call("bash", command="echo x >> counter")],
        Call("edit_file", path="a.txt", old_string="rest", new_string="more"),
        "Done.",
    )
    async with chat(claude={"api_key": key}) as session:
        assert (await session.run("Go")).output == "Done."
    assert "key=" in model.requests[-1] and key not in json.dumps(model.requests[-1].body)
    assert model.requests[-1].texts("user") == ["Go"]
    assert (project / "counter").read_text() == "x\n" and "more" in (project / "a.txt").read_text()
    assert not any(key.encode() in path.read_bytes() for path in (home / ".veil").glob("veil.db*"))


async def test_claude_has_one_way_to_ask_and_each_question_is_put_with_its_options(chat, model):
    def question(text, *labels):
        options = [{"label": label, "description": "An option."} for label in labels]
        return {"question": text, "header": "Menu", "multiSelect": False, "options": options}

    both = Call("AskUserQuestion", questions=[question("Drink?", "Tea", "Milk"), question("Size?", "S", "L")])
    model.reply = script(both, Call("ask_user", question="Why?"), "Done.", "Again.")
    user = User("Any")
    async with chat() as session:
        await session.run("Go", asker=user)
        await session.run("More", TurnOptions(provider="other"))
    names = [tool["name"] for tool in model.requests[0].body["tools"]]
    assert [name for name in names if name.lower().startswith("ask")] == ["AskUserQuestion"]
    assert user.asked == [("Drink?", ("Tea", "Milk")), ("Size?", ("S", "L")), ("Why?", ())]
    assert [(call.name, result.text) for call, result in stored(session)] == [("ask_user", "Any")] * 3
    assert model.requests[2].results == ["Drink?\nAny\n\nSize?\nAny", "Any"]


@pytest.mark.parametrize("name", ["claude-sonnet-4-6", "claude-opus-5-6"])
async def test_steering_joins_the_next_step_and_a_limit_stops_the_one_after(chat, model, name):
    model.reply = lambda seen: Call("bash", command=f"echo {len(seen.results)}")
    async with chat(claude={"model": name}) as session:
        session.subscribe(
            lambda event: (
                event.type == "tool_started" and len(model.requests) == 1 and session.steer("Turn left.")
            )
        )
        task = await session.run("Go", TurnOptions(max_steps=2))
    assert task.status == "limit"
    assert [json.dumps(seen.body).count("Turn left.") for seen in model.requests] == [0, 1]


async def test_a_call_that_repeats_an_id_is_not_lost(chat, model):
    model.reply = script(*(Call("bash", command=f"echo {word}").with_id("call_0") for word in "ab"), "Done.")
    async with chat() as session:
        assert (await session.run("Go")).output == "Done."
    assert [text.strip() for text in model.requests[-1].results] == ["a", "b"]


async def test_the_native_search_asks_the_same_api_and_counts_as_no_step(chat, model):
    def search(seen):
        assert seen.offered("web_search") == "WebSearch"
        return Call("web_search", query="kelp")

    model.reply = script(search, "Kelp is an alga.", "Done.")
    async with chat() as session:
        task = await session.run("Go")
    ((call, result),) = stored(session)
    assert (task.output, task.steps) == ("Done.", 2)
    assert (call.name, call.arguments) == ("web_search", {"query": "kelp"}) and "alga" in result.text


async def test_an_approval_that_must_wait_stops_the_cli_before_its_tool_runs(chat, model, project):
    class Away(User):
        async def approve(self, approval):
            raise Postponed(approval)

    model.reply = script(Call("write_file", path="marker", content="x"))
    async with chat(mode="default") as session:
        assert (await session.run("Go", asker=Away(""))).status == "waiting"
        assert not running()
    assert len(model.requests) == 1 and not (project / "marker").exists()


async def test_calls_that_change_nothing_run_side_by_side(chat, model):
    both = asyncio.Barrier(2)

    @tool(Arguments, "internal", parallel=True)
    async def meet(arguments, context):
        """Wait for the other call."""
        await asyncio.wait_for(both.wait(), 60)
        return "met"

    model.reply = script([Call("meet"), Call("meet")], "Done.")
    async with chat(tools=[meet]) as session:
        await session.run("Go")
    assert model.requests[-1].results == ["met", "met"]
