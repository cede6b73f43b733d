"""Long threads: Codex's summaries are kept, nothing is dropped unsaid, and one refusal ends no session."""

import base64
import io
import shutil

import PIL.Image

from tests.codex.conftest import app_servers
from tests.support import configure
from veil.app import open_runtime
from veil.core.messages import Image, Notice
from veil.core.tasks import TurnOptions
from veil.testing import Call, Fail, ScriptedModel, Think, script
from veil.testing.actions import End

FULL, SMALL = End(input_tokens=250_000), End(input_tokens=100)


def step(name):
    return Call("bash", command=f"echo {name} >> effects; echo result-of-{name}")


def picture():
    PIL.Image.new("RGB", (4, 4)).save(data := io.BytesIO(), "PNG")
    return Image("image/png", base64.b64encode(data.getvalue()).decode())


def warnings(events):
    return [event.text for event in events if isinstance(event, Notice) and event.kind == "warning"]


async def test_its_summary_outlives_a_retry_a_crash_a_hand_over_and_a_lost_thread(model, project, home):
    def kill(seen):
        (server,) = app_servers()
        server.kill()
        return "Never heard."

    model.reply = script(
        [step("one"), FULL],
        ["The gist of it", SMALL],
        ["Half", Fail.cut()],
        [step("two"), SMALL],
        kill,
        "Restarted.",
        "Back.",
    )
    with ScriptedModel(script(step("three"), "Finished.")) as other:
        configure(providers={"codex": model.provider("codex-cli", max_retries=1), "other": other.provider()})
        async with open_runtime() as runtime, runtime.session() as session:
            assert (await session.run("Work")).output == "Finished."
            assert (await session.run("More", TurnOptions(provider="codex"))).output == "Restarted."
        shutil.rmtree(home / ".codex/sessions")
        async with open_runtime() as runtime, runtime.session(session.id) as session:
            assert (await session.run("Again", TurnOptions(provider="codex"))).output == "Back."
    cut, retried, _, restarted, back = model.requests[2:]
    assert len({seen.body["prompt_cache_key"] for seen in (cut, retried, restarted, back)}) == 4
    for seen in retried, restarted, back:
        assert str(seen.body).count("The gist of it") == 1
        assert "result-of-one" not in str(seen.results)
    assert [result.strip() for result in back.results] == ["result-of-two", "result-of-three"]
    assert (project / "effects").read_text().split() == ["one", "two", "three"]


async def test_a_summary_for_which_codex_dropped_items_is_not_kept(model, chat, project):
    def reply(seen):
        if len(model.requests) == 1:
            return [step("one"), FULL]
        if seen.body["prompt_cache_key"] == model.requests[0].body["prompt_cache_key"]:
            return Fail.overflow() if len(model.requests) == 2 else "A summary of a part"
        return "Done."

    model.reply = reply
    async with chat() as session:
        task = await session.run("Work")
        assert "A summary of a part" not in str(session.messages)
    assert task.output == "Done.", task.error
    assert "A summary of a part" not in model.requests[-1]
    assert (project / "effects").read_text() == "one\n"


async def test_what_it_missed_is_measured_together_with_what_its_thread_holds(model):
    def reply(seen):
        if len(model.requests) == 1:
            return ["word " * 28_000, End(input_tokens=5000, output_tokens=35_000)]
        return "Done." if seen.tools else "A summary"

    model.reply = reply
    with ScriptedModel(lambda seen: "text " * 24_000 if seen.tools else "A summary") as other:
        codex = model.provider("codex-cli", context_window=60_000)
        configure(providers={"codex": codex, "other": other.provider()})
        async with open_runtime() as runtime, runtime.session() as session:
            await session.run("First")
            await session.run("Second", TurnOptions(provider="other"))
            assert (await session.run("Third", TurnOptions(provider="codex"))).output == "Done."
    first, *later = model.requests
    assert all(seen.body["prompt_cache_key"] != first.body["prompt_cache_key"] for seen in later)
    assert "A summary" in later[-1]


async def test_a_refused_image_is_left_out_and_a_repair_that_is_in_vain_is_not_kept(model, chat):
    refusal, events = Fail(400, message="unknown variant, expected `text`"), []
    model.reply = lambda seen: refusal
    async with chat() as session:
        session.subscribe(events.append)
        task = await session.run("Look", images=[picture()])
        assert (task.status, warnings(events)) == ("failed", [])
        model.reply = lambda seen: refusal if seen.images else "Fine."
        assert (await session.run("Look again")).output == "Fine."
        assert (await session.run("Other model", TurnOptions(model="gpt-6-luna"))).output == "Fine."
    assert [len(seen.images) for seen in model.requests] == [1, 0, 1, 0, 0]
    assert "because the server refused it" in model.requests[-1]
    (warning,) = warnings(events)
    assert "left out the images so far" in warning


async def test_another_accounts_reasoning_is_left_out_and_the_image_stays(project):
    events = []
    with ScriptedModel(script([Think("plan"), step("one")], "One.", "Two."), vendor="chatgpt") as model:
        session_id = None
        for key, images in ("dummy-a", [picture()]), ("dummy-b", []):
            configure(providers={"codex": model.provider("codex-cli", api_key=key)})
            async with open_runtime() as runtime, runtime.session(session_id) as session:
                session.subscribe(events.append)
                task, session_id = await session.run("Work", images=images), session.id
    assert task.output == "Two.", task.error
    assert [seen.texts("reasoning") for seen in model.requests] == [[], ["plan"], ["plan"], []]
    assert len(model.requests[-1].images) == 1
    assert "left out the reasoning so far" in warnings(events)[0]
    assert (project / "effects").read_text() == "one\n"
