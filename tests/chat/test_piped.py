import sys

import pytest

from tests.support import veil
from veil.app import open_runtime
from veil.cli.chat.piped import converse, stdin_lines
from veil.cli.flags import SessionFlags
from veil.core.errors import UsageError
from veil.core.tasks import TurnOptions
from veil.testing import Call, Fail, script


def test_each_line_is_a_turn_and_nobody_is_asked(model, project):
    calls = [Call("bash", command="touch made"), Call("ask_user", question="Sure?")]
    model.reply = script("**One**\x1b[2J", calls, "Two", "Three")
    done = veil("chat", "first", input="\ufeffsecond\r\n\r\ny\r\n/mode plan\r\n/exit\r\nnever\r\n")
    assert (done.returncode, done.stdout) == (0, "**One**\\x1b[2J\nTwo\nThree\nMode: plan. Only read.\n")
    assert "Denied bash(touch made)" in done.stderr and "veil chat --session" in done.stderr
    assert model.requests[-1].texts("user") == ["first", "second", "y"]
    assert not (project / "made").exists()


@pytest.mark.parametrize(
    ("lines", "status"),
    [
        (["fail", "go"], 1),
        (["fail", "/retry"], 0),
        (["/nope", "fail", "/retry"], 2),
        (["/help", "/todos"], 0),
    ],
)
async def test_the_exit_status_is_honest(model, capsys, lines, status):
    model.reply = script(Fail(400), "Fine.")
    async with open_runtime() as runtime:
        assert await converse(runtime, SessionFlags(), TurnOptions(), iter(lines)) == status
    assert capsys.readouterr().out.endswith("Fine.\n" if "fail" in lines else "The todo list is empty.\n")


def test_stdin_in_other_encodings(tmp_path, monkeypatch):
    path = tmp_path / "input"
    path.write_bytes("café\r\nb".encode("utf-16"))
    with path.open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert list(stdin_lines()) == ["café", "b"]
    path.write_bytes("good\ncafé\n".encode("latin-1"))
    with path.open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        lines = stdin_lines()
        assert next(lines) == "good"
        with pytest.raises(UsageError, match="not UTF-8"):
            next(lines)
