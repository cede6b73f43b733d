import json
import threading

import pytest

from tests.chat.seat import CTRL_C, chat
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
        await seat.see("Give a number")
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
