"""Veil decides between Codex's steps, also where a step only patches and so calls none of Veil's tools."""

from veil.app import open_runtime
from veil.core.asking import Decision
from veil.core.tasks import TurnOptions
from veil.testing import Call, Fail, script
from veil.testing.actions import End


def add(name):
    return Call.patch(f"*** Add File: {name}", "+x")


async def test_a_step_that_only_patches_is_stored_first_and_can_be_steered_and_limited(model, chat, project):
    class Asker:
        async def approve(self, approval):
            stored = [call.id for message in session.messages for call in message.calls]
            asked.append((approval.call.id in stored, len(list(project.glob("*.txt")))))
            if len(asked) == 1:
                session.steer("Make it blue.")
            return Decision("once")

    asked = []
    model.reply = script(add("a.txt"), add("b.txt"), "Done.")
    async with chat(mode="default") as session:
        task = await session.run("Patch", TurnOptions(max_steps=2), asker=Asker())
        assert (task.status, len(model.requests)) == ("limit", 2)
        assert asked == [(True, 0), (True, 1)]
        assert (await session.run("Go on")).output == "Done."
    assert model.requests[1].texts("user") == ["Patch", "Make it blue."]
    assert model.requests[2].texts("user") == ["Patch", "Make it blue.", "Go on"]
    assert sorted(path.name for path in project.iterdir() if path.name != ".veil") == ["a.txt", "b.txt"]


async def test_a_dollar_limit_holds_on_codexs_default_model(model, chat):
    model.reply = lambda seen: [add(f"{len(seen.results)}.txt"), End(input_tokens=100_000)]
    async with chat(provider={"model": None}) as session:
        task = await session.run("Patch", TurnOptions(max_usd=0.5, max_steps=20))
    step = task.usage.cost_usd / len(model.requests)
    assert task.status == "limit"
    assert 0.5 <= task.usage.cost_usd < 0.5 + step
    assert task.model == model.requests[0].model


async def test_another_models_words_get_their_phase_and_codex_reports_its_window(chain):
    _, codex = chain(
        ["Hello.", ["Looking.", Call("list_dir")], Fail.usage_limit()],
        ["Done."],
        engines=["openai", "codex-cli"],
        b={"model": "gpt-6.1-terra"},
    )
    events = []
    async with open_runtime() as runtime, runtime.session() as session:
        await session.run("Hi")
        session.subscribe(events.append)
        await session.run("Look")
    said = [item for item in codex.requests[0].body["input"] if item.get("role") == "assistant"]
    assert [item["phase"] for item in said] == ["final_answer", "commentary"]
    assert [event for event in events if event.type == "used"][-1].context_window == 475_000
