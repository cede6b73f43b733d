"""Checkpoints within a turn, and requests that the API refuses."""

import json

import pytest

from tests.claude.support import PIXEL, Recorder, running
from tests.claude.test_turns import assert_each_extends_the_last
from tests.support import wait_for
from veil.core.events import Compacted
from veil.core.tasks import TurnOptions
from veil.testing import Call, End, Fail, ScriptedModel, Think, script
from veil.testing.vendors import count_tokens


@pytest.fixture
def model():
    with ScriptedModel(script(), vendor="anthropic") as model:
        yield model
    assert not model.flaws


@pytest.mark.parametrize("fault", ["a 500", "a kill"])
async def test_a_compaction_survives_a_fault_in_the_very_next_request(
    chat, model, project, monkeypatch, fault
):
    recorder, faults, summaries = Recorder(monkeypatch), [fault], []

    def reply(seen):
        if "<summary>" in seen.prompt:
            summaries.append(seen)
            return "<summary>Counted to two.</summary>"
        step = int(seen.results[-1].split()[1]) + 1 if seen.results else 1
        if step == 4 and faults:
            if faults.pop() == "a kill":
                wait_for(lambda: recorder.of(Compacted))
                running()[0].kill()
            return Fail(500)
        size = End(input_tokens=190_000 if step == 3 else 100)
        return [Call("bash", command=f"echo step {step} | tee -a counter"), size] if step < 6 else "Done."

    model.reply = reply
    async with chat(claude={"max_retries": 1}) as session:
        task = await session.run("Count")
        if fault == "a kill":
            assert task.attempts[0].error.kind == "crashed"
            task = await session.resume(task.task_id).result()
    assert task.output == "Done." and len(summaries) == 1
    assert (project / "counter").read_text().split()[1::2] == list("12345")
    failed, retried = model.requests[4:6]
    assert retried.items == failed.items and "Counted to two." in retried and "step 1" not in retried
    (compacted,) = recorder.of(Compacted)
    assert compacted.summary.startswith("Counted to two.\n") and "echo step 3" in compacted.summary
    assert "kept verbatim" not in compacted.summary


async def test_a_retry_sends_the_request_that_failed(chat, model, project):
    (project / "a.txt").write_text("alpha")
    calls = [Call("read_file", path="a.txt"), Call("list_dir"), Call("bash", command="echo x >> counter")]
    model.reply = script([Think("Hm."), *calls], Fail(500), calls, Fail(529), "Done.")
    async with chat(claude={"max_retries": 1}) as session:
        assert (await session.run("Go")).output == "Done."
    assert (project / "counter").read_text() == "x\nx\n"
    assert_each_extends_the_last(model.requests)


async def test_a_refused_image_is_left_out_whatever_the_words(chat, model, monkeypatch):
    recorder = Recorder(monkeypatch)
    model.reply = lambda seen: Fail(400, message="Zorp.") if seen.images else [Think("Hm."), "Fine."]
    async with chat() as session:
        await session.run("Hello")
        assert (await session.run("Look", images=[PIXEL])).output == "Fine."
    count = len(model.requests)
    async with chat(session.id) as session:
        assert (await session.run("And now?")).output == "Fine."
    assert len(model.requests) == count + 1 and "Look" in model.requests[-1]
    assert model.requests[-1].texts("reasoning") == ["Hm.", "Hm."]
    (warning,) = recorder.warnings()
    assert "without the images" in warning and "Zorp." in warning


@pytest.mark.parametrize("words", [None, "Zorp."])
async def test_reasoning_that_is_refused_after_a_change_is_left_out(chat, model, project, words):
    model.reply = script([Think("Hm."), Call("bash", command="echo hi")], [Think("So."), "One."])
    async with chat() as session:
        await session.run("1")
    if not words:
        (project / "AGENTS.md").write_text("New rules.")
    model.reply = lambda seen: Fail(400, message=words) if words and seen.texts("reasoning") else "Two."
    async with chat(session.id) as session:
        assert (await session.run("2")).output == "Two."
    assert model.requests[2].texts("reasoning") == ["Hm.", "So."]
    last = model.requests[-1]
    assert [item.kind for item in last.items] == ["user", "call", "result", "assistant", "user"]


async def test_a_summary_for_which_claude_dropped_messages_is_not_kept(chat, model):
    """One step is larger than the window, so no summary of Claude's own can cover it."""

    def reply(seen):
        if seen.engine == "openai":
            calls = [Call("bash", command=f"echo mark-{n}; seq 100000 103900") for n in range(8)]
            return "One." if seen.results else calls
        if (size := count_tokens(seen)) > 50_000:
            return Fail(400, message=f"prompt is too long: {size} tokens > 50000 maximum")
        return "<summary>Of a part.</summary>" if "<summary>" in seen.prompt else "Two."

    model.reply = reply
    async with chat() as session:
        await session.run("1", TurnOptions(provider="other"))
        assert (await session.run("2", TurnOptions(provider="claude"))).output == "Two."
        assert "Of a part." not in str(session.messages)
    assert any("truncated for compaction" in seen for seen in model.requests)
    assert "Of a part." not in model.requests[-1]
    assert all(f"echo mark-{n}" in json.dumps(model.requests[-1].body) for n in range(8))


@pytest.mark.parametrize("name", [None, "haiku", "claude-opus-4-6", "claude-opus-4-7"])
async def test_the_window_is_known_before_the_cli_reports_it(chat, model, name):
    model.reply, events = script("Hi."), []
    async with chat(claude={"model": name}) as session:
        session.subscribe(events.append)
        await session.run("Go")
    (started,) = (event for event in events if event.type == "attempt_started")
    assert started.context_window == [event for event in events if event.type == "used"][-1].context_window
