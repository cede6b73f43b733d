"""`veil chat` in a real terminal, on the real engines. Needs tmux."""

import signal
import socket
from pathlib import Path

import pytest

from tests.external.terminal import alive
from tests.support import configure, veil_json, wait_for
from veil.testing import ENGINES, Call, Fail, ScriptedModel, script


def test_one_turn_crosses_three_engines(tmux, project):
    (project / "calc.py").write_text("a - b\n")
    edit = Call("edit_file", path="calc.py", old_string="a - b", new_string="a + b")
    answer = [f"- **point** {number}\n" for number in range(60)]
    with (
        ScriptedModel(script(Call("read_file", path="calc.py"), edit, Fail.usage_limit())) as first,
        ScriptedModel(script(Call("bash", command="echo ran >> count"), Fail.usage_limit())) as second,
        ScriptedModel(script(answer)) as third,
    ):
        providers = {"claude": first.provider("claude-cli"), "codex": second.provider("codex-cli")}
        configure("default", providers=providers | {"local": third.provider()})
        tmux.start("chat")
        tmux.see("Type a message")
        tmux.send("fix it", "Allow edit_file?")
        assert "· claude ·" in tmux.text and "+a + b" in tmux.text
        tmux.send("y", "Allow bash?")
        assert "· codex ·" in tmux.text
        tmux.send("y", "point 59")
        tmux.send("/exit", "status 0\nrestored")
    lines = tmux.text.splitlines()
    assert [line for line in lines if "point" in line] == [f"• point {number}" for number in range(60)]
    assert sum("engine changed" in line for line in lines) == 2
    assert "Type a message" not in tmux.text and "Resume with: veil chat --session" in tmux.text
    assert [(project / name).read_text() for name in ("calc.py", "count")] == ["a + b\n", "ran\n"]


@pytest.mark.parametrize("ending", ["SIGTERM", "closed terminal"])
def test_it_ends_in_good_order(tmux, project, ending):
    with ScriptedModel(script(Call("bash", command="touch started; sleep 300"))) as model:
        configure(providers={"local": model.provider()})
        tmux.start("chat", "go")
        wait_for((project / "started").exists)
        processes = tmux.processes()
        if ending == "SIGTERM":
            processes[0].send_signal(signal.SIGTERM)
            tmux.see("status 130\nrestored")
            assert "Resume with" in tmux.text
        else:
            tmux("kill-server")
        wait_for(lambda: not any(map(alive, processes)))
    [session] = veil_json("sessions", "list")
    last = veil_json("sessions", "show", session["session_id"])["messages"][-1]
    assert "interrupted while it ran" in last["parts"][0]["text"]


@pytest.mark.parametrize("first", range(3), ids=ENGINES)
def test_a_days_work(tmux, project, monkeypatch, first):
    """Plan, approve, start a server and edit on one engine; check the page on the next."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (project / "index.html").write_text("<h1>Hello</h1>\n")
    monkeypatch.setenv("EDITOR", """sh -c 'echo Editing; read line; echo "$line" >> "$0"'""")
    engine, following = ENGINES[first], ENGINES[(first + 1) % 3]
    edit = Call("edit_file", path="index.html", old_string="Hello", new_string="Welcome")
    if engine == "codex-cli":
        edit = Call.patch("*** Update File: index.html", "@@", "-<h1>Hello</h1>", "+<h1>Welcome</h1>")
    serve = f"python -m http.server {port} --bind 127.0.0.1"
    planning = script(
        [Call("bash", command="ls | head"), Call("read_file", path="index.html")],
        Call("present_plan", plan="1. Serve the page\n2. Change its heading\n"),
        Call("bash", command=serve, background=True),
        Call("process", id=1, until="Serving HTTP"),
        edit,
        Fail.usage_limit(),
    )
    checking = script(Call("bash", command=f"curl -s 127.0.0.1:{port}"), "The page is right.")
    with ScriptedModel(planning) as planner, ScriptedModel(checking) as checker:
        configure("default", providers={"one": planner.provider(engine), "two": checker.provider(following)})
        tmux.start("chat")
        tmux.see("Type a message")
        tmux("send-keys", "BTab", "BTab")  # perhaps before Veil has loaded
        tmux.see("plan mode")
        tmux.send("Greet\x1b[27;2;13~better", "Carry it out?")
        tmux.send("e", "Editing")
        tmux.send("3. Check it", "┃ 3. Check it")
        tmux.see("Carry it out?")
        tmux.send("s", "Allow bash?")
        tmux.send("a", f"$ curl -s 127.0.0.1:{port}")
        tmux.see("Allow bash?")
        tmux.send("y", "The page is right.")
        assert "+<h1>Welcome</h1>" in tmux.text and tmux.text.count("engine changed") == 1
        tmux.send("/ps", "[running for")
        processes = tmux.processes()
        tmux.send("/exit", "status 0\nrestored")
    wait_for(lambda: not any(map(alive, processes)))
    assert "This ends with the session: python -m http.server" in tmux.text
    assert planner.requests[0].prompt == "Greet\nbetter"
    assert "3. Check it" in checker.requests[0] and checker.requests[-1].results[-1] == "<h1>Welcome</h1>"


def test_the_sandbox_is_offered_and_then_nothing_is_asked(tmux, project):
    outside = Path.home() / "outside"
    replies = script(
        Call("bash", command="touch a"), "One.", Call("bash", command=f"touch b {outside}"), "Two."
    )
    with ScriptedModel(replies) as model:
        configure("default", providers={"local": model.provider()})
        tmux.start("chat", "go")
        tmux.see("Allow bash?")
        tmux.send("y", "/sandbox on turns it on")
        tmux.send("/sandbox on", "Sandbox: workspace, without network.")
        tmux.send("again", "Two.")
    assert (project / "b").exists() and not outside.exists()
