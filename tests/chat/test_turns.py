import json
import re
import threading

import pytest
from PIL import Image

from tests.chat.seat import CTRL_C, UP, chat
from tests.support import configure
from tests.tools.test_images import saved
from veil.core.errors import NotFound
from veil.testing import Call, End, Fail, Pause, ScriptedModel, Think, script

PNG = saved(Image.new("RGB", (1, 1)))


async def test_a_turn_is_drawn_and_its_session_can_be_resumed(model, project):
    (project / "a.txt").write_text("one\ntwo\n")
    plan = Call("todo_write", todos=[{"content": "Look", "status": "in_progress"}])
    model.reply = script(
        [Think("Hmm."), Call("read_file", path="a.txt")],
        plan,
        plan,
        ["It has **two", "** lines.\x1b]0;title\x07", End(input_tokens=2490, cost_usd=0.25)],
    )
    async with chat("count") as seat:
        await seat.see("lines.")
        await seat.idle()
        assert seat.status_line == "default · local · scripted · default mode · context 2.5k (10%) · $0.25"
    assert seat.status == 0
    *shown, farewell = [line for line in seat.text.partition("> ")[2].splitlines() if line]
    assert shown == [
        "count",
        "Hmm.",
        "✓ read_file(a.txt)  2 lines",
        "  [>] Look",
        r"It has two lines.\x1b]0;title\x07",
    ]
    assert re.fullmatch("Resume with: veil chat --session [0-9a-f]{16}", farewell)
    assert "\x1b]" not in seat.getvalue() and "\x1b[?1049h" not in seat.getvalue()

    async with chat(latest=True) as seat:
        await seat.see(f"Session {farewell[-16:]}: count > count 3 tool calls It has two lines.")
        await seat.idle()
        assert seat.status_line.endswith("$0.25")


async def test_steering_a_side_question_and_a_waiting_command(model):
    go = threading.Event()
    model.reply = script(["Working on it", Pause(go)], "A side answer.", "Steered.", "Fresh.")
    async with chat() as seat:
        await seat.send("start", "Working on it")
        await seat.send("/btw why?", "A side answer.")
        await seat.send("and this", "steering: and this")
        await seat.send("/new", "next: /new")
        await seat.send("afresh", "next: afresh")
        go.set()
        await seat.see("> and this Steered. > /new")
        await seat.see("Fresh.")
    steered, fresh = model.requests[2:]
    assert steered.texts("user") == ["start", "and this"] and "side answer" not in steered
    assert fresh.texts("user") == ["afresh"]


async def test_a_stopped_or_failed_turn_can_be_carried_on(model):
    model.reply = script(["Half", Pause(60)], Fail(400, message="No good"), "Whole.")
    async with chat() as seat:
        await seat.send("start", "Half")
        seat.type("a draft" + CTRL_C)
        await seat.see("Interrupted. /retry")
        await seat.see("> a draft")
        await seat.idle()
        await seat.do(CTRL_C + "/retry", "No good")
    async with chat(latest=True) as seat:
        await seat.see("The last turn did not finish (failed).")
        await seat.do("/retry", "Whole.")
        await seat.do("/retry", "There is no unfinished turn")
    assert model.requests[-1].texts("user").count("start") == 1


async def test_a_change_of_engine_is_marked_and_a_wait_counts_down(model):
    model.reply = lambda seen: Fail.usage_limit()
    with ScriptedModel(script("From the spare.", Fail.usage_limit())) as spare:
        configure(providers={"local": model.provider(), "spare": spare.provider()})
        async with chat("go", wait=True) as seat:
            await seat.see("From the spare.")
            assert re.search(r"engine changed ─+\nlocal hit its usage limit", seat.text)
            await seat.idle()
            assert "spare" in seat.status_line and seat.colour_of("bypassPermissions") == "red"
            await seat.send("more", "Going on in 59 min")
    assert "Resume with" in seat.text


async def test_enter_waits_for_a_reset_and_anything_else_is_sent_as_typed(model):
    model.reply = lambda seen: Fail.usage_limit()
    async with chat("go") as seat:
        await seat.see("Enter runs /wait")
        await seat.do("/diff", "There are no changes to files.")
        await seat.do("go on", "Enter runs /wait")
        await seat.send("", "Going on in 59 min")
    assert [seen.prompt for seen in model.requests] == ["go", "go on"]


async def test_lines_pastes_images_and_history(model, project, home):
    (project / "my shots").mkdir()
    (project / "my shots" / "screen.png").write_bytes(PNG)
    (project / "fake.png").write_text("text")
    key = "sk-0123456789abcdef0123"
    configure(providers={"local": model.provider(api_key=key)})
    log = "\n".join(f"line {number}" for number in range(500))
    async with chat() as seat:
        await seat.do("one\x1b\rtwo\\\r\x1b[200~three\r\nfour\x1b[201~", "Heard one")
        seat.type(f"\x1b[200~{log}\x1b[201~")
        await seat.see("> [paste 1: 500 lines]")
        await seat.do("", "Heard line 0")
        seat.type("see @scr")
        await seat.see("my shots/screen.png")
        await seat.do("\t", "Attached screen.png.")
        await seat.do("@fake.png", "not a PNG")
        await seat.do(f"@gone.png {key}", "is not attached")
    assert [seen.prompt for seen in model.requests[:3]] == [
        "one\ntwo\nthree\nfour",
        log,
        'see @"my shots/screen.png"',
    ]
    assert len(model.requests[2].images) == 1
    history = home / ".veil" / "history"
    assert history.stat().st_mode & 0o777 == 0o600 and key not in history.read_text()
    assert json.loads(history.read_text().splitlines()[1]) == log
    async with chat() as seat:
        await seat.idle()
        seat.type(UP + UP)
        await seat.see("> @fake.png")
    assert "Resume with" not in seat.text


async def test_a_chat_that_cannot_begin_says_why(model):
    with pytest.raises(NotFound, match="Did you mean 'local'"):
        async with chat(provider="lokal") as seat:
            await seat.see("never")


async def test_the_context_report_counts_what_a_small_window_is_offered(model):
    model.reply = lambda seen: "Hi."
    configure(providers={"local": model.provider(context_window=12_000)})
    async with chat() as seat:
        await seat.do("go", "Hi.")
        await seat.do("/context", "Window 12,000 tokens")
        assert f"\n{len(model.requests[-1].tools)} tools " in seat.text
