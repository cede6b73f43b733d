"""The keys and commands of a day's work, and what chat shows of it."""

import json
import threading

import anyio
import pytest
from prompt_toolkit.input import create_pipe_input

from tests.chat.seat import CTRL_C, CTRL_G, CTRL_O, DOWN, SHIFT_TAB, Seat, chat
from tests.support import configure
from veil.app import open_runtime
from veil.cli.chat import visual
from veil.cli.chat.completion import Completions
from veil.cli.chat.editor import Editor
from veil.cli.chat.history import PrivateHistory
from veil.cli.chat.screen import Screen
from veil.core.errors import UsageError
from veil.testing import Call, End, Pause, Plan, script

UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"


async def test_shift_enter_in_each_encoding(project):
    new_lines = ["\x1b[27;2;13~", "\x1b[13;2u", "\x1b[13;130u", "\x1b[57414;2u", "\x1bOM", "\x1b\r", "\x1b\n"]
    sent = []
    with create_pipe_input() as keyboard:
        seat, editor = Seat(keyboard), Editor(PrivateHistory(project / "history"), Completions(project))
        editor.submit = sent.append
        async with anyio.create_task_group() as group:
            group.start_soon(Screen(editor, keyboard, seat).run)
            for keys in [*new_lines, "\n", "\\\r\n"]:
                sent.clear()
                for part, line in ("a", "a"), (keys, "a\n"), ("b", "a\nb"):
                    seat.type(part)
                    await seat.until(lambda line=line: editor.text == line)
                seat.type("\r")
                await seat.until(lambda: sent == ["a\nb"])
            seat.type("typed ahead\n")
            await seat.until(lambda: sent[-1] == "typed ahead")
            group.cancel_scope.cancel()


async def test_output_diffs_and_an_agents_calls_are_shown(model, project):
    (project / "a.txt").write_text("old\n")
    model.reply = script(
        Call("bash", command=f"seq 101 130; {UNTIL_GO}"),
        Call("edit_file", path="a.txt", old_string="old", new_string="new"),
        Call("agent_spawn", prompt="Help."),
        Call("write_file", path="b.txt", content="".join(f"row {n}\n" for n in range(40))),
        Call("bash", command="until [ -e more ]; do sleep 0.02; done"),
        "Helped.",
        "Done.",
    )
    async with chat("go", permission_mode="bypassPermissions") as seat:
        await seat.see("│ 126 │ 127 │ 128 │ 129 │ 130")
        assert "125" not in seat.text
        (project / "go").touch()
        await seat.see("agent_spawn(Help.) ✓ default: write_file(b.txt) +40 -0 · default: bash(")
        (project / "more").touch()
        await seat.see("Done.")
        await seat.idle()
        assert (seat.colour_of("-old"), seat.colour_of("+new")) == ("red", "green")
        assert "\n  ✓ default: write_file(b.txt)" in seat.text and "17 more lines" in seat.text
        assert "│" not in seat.text and "row 39" not in seat.text
        seat.type(CTRL_O)
        await seat.see("Show which call?")
        await seat.send(DOWN, "+row 39")
        seat.type(CTRL_O)
        await seat.see("Show which call?")
        await seat.send("seq", "101 102 103")
    async with chat(latest=True) as seat:
        await seat.idle()
        seat.type(CTRL_O)
        await seat.see("Show which call?")
        await seat.send("seq", "101 102 103")
        seat.type(CTRL_O)  # and the user leaves with the list open
        await seat.see("Show which call?")


async def test_a_queued_message_waits_and_the_mode_key_holds_at_once(model, project):
    go = threading.Event()
    write = Call("write_file", path="a.txt", content="a")
    model.reply = script(["Soon", Pause(go), write], "First.", "Second.")
    async with chat() as seat:
        await seat.send("start", "Soon")
        seat.type("later\t")
        await seat.see("next: later")
        await seat.send("now", "steering: now")
        seat.type(SHIFT_TAB * 2)
        await seat.until(lambda: "plan mode" in seat.status_line)
        go.set()
        await seat.see("First. > later Second.")
        seat.type(SHIFT_TAB)
        await seat.until(lambda: "default mode" in seat.status_line)
    assert not (project / "a.txt").exists()
    assert [seen.texts("user") for seen in model.requests[1:]] == [
        ["start", "now"],
        ["start", "now", "later"],
    ]


async def test_a_shell_line_runs_unasked_and_the_model_sees_it(model, project):
    async with chat("!touch from-argument") as seat:
        await seat.see("Heard !touch")
        await seat.do("!echo $((6 * 7)); exit 3", "42 [Exit status 3]")
        await seat.send(f"!echo $((7 * 7)); {UNTIL_GO}", "│ 49")
        seat.type(CTRL_C)
        await seat.see("49 Interrupted.")
        await seat.do("![a](b.gif) why?", "Heard")
    assert "<output>\n42\n[Exit status 3]\n</output>" in model.requests[-1]
    assert len(model.requests) == 2 and not list(project.iterdir())


async def test_a_plan_is_returned_edited_and_handed_on(model, project, monkeypatch):
    configure("plan", providers={"local": model.provider(), "other": model.provider(model="second")})
    monkeypatch.setenv("EDITOR", "sed -i.old s/red/blue/")
    plan, write = (
        Call("present_plan", plan="1. Paint it **red**"),
        Call("write_file", path="a", content="a\n"),
    )
    model.reply = script(plan, plan, write, "Painted.", "Still me.")
    async with chat("go", provider="local") as seat:
        await seat.see("1. Paint it red")
        await seat.see("Carry it out?")
        assert "\a" in seat.getvalue()
        await seat.send("Think again", "┃ The plan")
        await seat.see("Carry it out?")
        await seat.send("e", "Paint it blue")
        await seat.see("Carry it out?")
        await seat.send("p", "Who carries it out?")
        await seat.send("oth", "Have other carry it out?")
        await seat.do("s", "Painted.")
        assert "· other · second · acceptEdits" in seat.status_line
        await seat.do("Who?", "Still me.")
    assert [seen.model for seen in model.requests] == ["scripted"] * 2 + ["second"] * 3
    returned, approved = model.requests[2].results
    assert "Think again" in returned and "edited" not in returned and approved.endswith("it **blue**")


async def test_always_processes_reports_and_the_model_picker(model, project, monkeypatch):
    providers = {"local": model.provider(context_window=100_000), "other": model.provider(model="second")}
    configure("default", providers=providers)
    monkeypatch.setattr("veil.cli.chat.dispatcher._AWAY_SECONDS", 0)
    monkeypatch.setenv("VISUAL", "sed -i.old 's/$/ and more/'")
    (project / "serve.sh").write_text("echo listening; sleep 600")
    server = Call("bash", command="sh serve.sh", background=True)
    model.reply = script(server, Call("process", id=1, until="listening"), "Up.", "Fine.")
    async with chat("go") as seat:
        await seat.see("It keeps running, in the background.")
        await seat.see("a yes, always")
        await seat.do("a", "Up.")
        await seat.until(lambda: seat.getvalue().count("\a") == 2)
        assert "has not printed" not in model.requests[-1]
        assert "1 running" in seat.status_line
        await seat.do("/ps", "1 sh serve.sh [running for")
        await seat.do("/ps 1", "listening")
        await seat.do("/status", "Allowed for now bash(sh serve.sh *)")
        await seat.do("/context", "Window 100,000 tokens")
        assert "System prompt" in seat.text and "as local counted" in " ".join(seat.text.split())
        await seat.do("/ps stop 2", "a number that /ps lists")
        await seat.do("/ps stop 1", "Background process 1 (sh serve.sh) was stopped.")
        await seat.send("/model", "second on other")
        await seat.do(DOWN, "Next: other (second), then local (scripted).")
        await seat.send("/model", "Which model?")
        await seat.do("third", "Next: other (third)")
        seat.type("one" + CTRL_G)
        await seat.see("> one and more")
        await seat.do("", "Fine.")
    assert (model.requests[-1].prompt, model.requests[-1].model) == ("one and more", "third")
    saved = json.loads((project / ".veil" / "settings.local.json").read_text())
    assert saved["permissions"]["allow"] == ["bash(sh serve.sh *)"]


async def test_whatever_the_editor_saves_is_read_or_kept(project, monkeypatch):
    monkeypatch.setenv("EDITOR", "cp saved")
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        (project / "saved").write_bytes("café\r\nau lait\r\n".encode(encoding))
        assert await visual.edit("") == "café\nau lait"
    (project / "saved").write_bytes(b"caf\xe9!")
    with pytest.raises(UsageError, match="did not save UTF-8") as raised:
        await visual.edit("")
    assert (project / str(raised.value).split(" is in ")[1][:-1]).read_bytes() == b"caf\xe9!"
    monkeypatch.setenv("EDITOR", "no-such-editor 2>/dev/null")
    with pytest.raises(UsageError, match="status 127"):
        await visual.edit("draft")


async def test_a_shell_line_during_a_turn_reaches_its_next_step(model):
    go = threading.Event()
    model.reply = script(["Soon", Pause(go), Call("bash", command="ls")], "Done.")
    async with chat("go") as seat:
        await seat.see("Soon")
        await seat.send("!echo $((6 * 7))", "42")
        await seat.until(lambda: "bash(echo" not in seat.text)
        go.set()
        await seat.see("Done.")
    assert "<output>\n42\n</output>" in model.requests[1].prompt


async def test_the_status_line_forgets_a_plan_that_is_cleared_elsewhere(chain, monkeypatch):
    monkeypatch.setattr("veil.cli.chat.dispatcher._PLAN_SECONDS", 0.05)
    chain([["Hello.", End(plan=Plan(100, 10))]], engines=["codex-cli"])
    async with chat() as seat:
        await seat.do("Hi", "Hello.")
        await seat.see("plan 100%")
        async with open_runtime() as elsewhere:
            await elsewhere.clear_cooldowns()
        await seat.until(lambda: "context" in seat.status_line and "plan" not in seat.status_line)
