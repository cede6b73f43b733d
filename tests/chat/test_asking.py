import json
import threading

import anyio
import pytest
from prompt_toolkit.input import create_pipe_input

from tests.chat.seat import CTRL_C, Seat, chat
from veil.cli.chat.asking import Dialogs
from veil.cli.chat.completion import Completions
from veil.cli.chat.editor import Editor
from veil.cli.chat.history import PrivateHistory
from veil.cli.chat.screen import Screen
from veil.cli.chat.transcript import Transcript
from veil.core.asking import Approval
from veil.core.messages import ToolCall
from veil.settings.trust import is_trusted
from veil.testing import Call, Pause, script


async def test_once_for_the_session_and_no_with_a_reason(model, project):
    (project / "a.txt").write_text("old\n")
    touch = Call("bash", command="touch made")
    model.reply = script(
        Call("edit_file", path="a.txt", old_string="old", new_string="new"),
        Call("bash", command="echo safe \x1b[8m\r; touch " + "x" * 100 + "END"),
        touch,
        touch,
        "Done.",
    )
    async with chat("go") as seat:
        await seat.see("Allow edit_file?")
        assert (seat.colour_of("-old"), seat.colour_of("+new")) == ("red", "green")
        await seat.send("y", "Allow bash?")
        assert r"$ echo safe \x1b[8m\r; touch" in seat.text and "xEND" in seat.text
        await seat.send("yes but shorter", "$ touch made")
        await seat.see("Allow bash?")
        await seat.send("s", "Done.")
    assert sorted(path.name for path in project.iterdir()) == ["a.txt", "made"]
    assert (project / "a.txt").read_text() == "new\n"
    assert model.requests[-1].results[1] == "The user denied this call. yes but shorter"
    assert seat.text.count("✓ bash(touch made)") == 2


async def test_keys_typed_ahead_never_approve(model, project):
    go = threading.Event()
    model.reply = script(["Soon", Pause(go), Call("bash", command="touch made")], "Fine.")
    async with chat("go") as seat:
        await seat.see("Soon")
        go.set()
        seat.type("y\r\ry")
        await seat.see("Allow bash?")
        seat.type("\r\r")
        await seat.send("n", "Fine.")
        assert "\n> y\n─" in seat.text  # the draft is back
    assert not (project / "made").exists()
    assert model.requests[-1].results == ["The user denied this call."]


async def test_a_long_diff_a_question_and_ctrl_c(model, project, monkeypatch):
    monkeypatch.setattr("veil.cli.chat.asking.DIFF_LINES", 10)
    content = "".join(f"row {number}\n" for number in range(15))
    model.reply = script(
        Call("ask_user", question="Which?", options=["red", "blue"]),
        Call("write_file", path="long.txt", content=content),
    )
    async with chat("go") as seat:
        await seat.see("2. blue")
        await seat.see("A number, or")
        await seat.send("2", "show 7 more lines")
        assert "row 14" not in seat.text
        await seat.send("m", "+row 14")
        await seat.see("Allow write_file?")
        seat.type(CTRL_C)
        await seat.see("Interrupted.")
        await seat.idle()
        assert "Allow write_file?" not in seat.text
    assert model.requests[-1].results == ["blue"]
    assert not (project / "long.txt").exists()


@pytest.mark.parametrize(
    ("answer", "mode", "recorded"),
    [("y", "acceptEdits", True), ("o", "acceptEdits", False), ("n", "default mode", False)],
)
async def test_the_trust_question(model, project, home, answer, mode, recorded):
    (project / ".veil").mkdir()
    (project / ".veil" / "settings.json").write_text(json.dumps({"permissions": {"mode": "acceptEdits"}}))
    async with chat() as seat:
        seat.type("y\r")
        await seat.see("Trust this project?")
        assert ".veil/settings.json: permissions.mode" in seat.text
        await seat.do(answer, "Heard y.")
        assert mode in seat.status_line
    assert is_trusted(home / ".veil", project) == recorded


async def test_approvals_that_come_together_are_shown_one_by_one(project):
    answers = {}
    with create_pipe_input() as keyboard:
        seat = Seat(keyboard)
        screen = Screen(Editor(PrivateHistory(project / "history"), Completions(project)), keyboard, seat)
        dialogs = Dialogs(screen, Transcript(screen))

        async def ask(word, command):
            call = ToolCall(word, "bash", {"command": command})
            answers[word] = (await dialogs.approve(Approval(call, "Why."))).answer

        async with anyio.create_task_group() as group:
            group.start_soon(screen.run)
            group.start_soon(ask, "first", "fir\u200bst")
            group.start_soon(ask, "second", "second" + "\n" * 30)
            await seat.see("Allow bash?")
            assert r"$ fir\u200bst" in seat.text and "second" not in seat.text
            await seat.send("n", "Allow bash? It is 33 rows long.")
            seat.type("y\r")
            await seat.until(lambda: len(answers) == 2)
            group.cancel_scope.cancel()
    assert answers == {"first": "deny", "second": "once"}


async def test_a_retry_has_the_mode_that_the_status_line_shows(model, project):
    model.reply = script(["Soon", Pause(60)], Call("bash", command="touch made"))
    async with chat("go", permission_mode="bypassPermissions") as seat:
        await seat.see("Soon")
        await seat.do(CTRL_C + "/mode auto", "Mode: default.")
        await seat.send("/retry", "Allow bash?")
    assert not (project / "made").exists()
