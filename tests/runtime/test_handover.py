"""One conversation, any engine: on the real binaries."""

from itertools import product

import anyio
import pytest
from hypothesis import Phase, given, settings

from tests.core.histories import histories, images_in, tokens_in
from tests.runtime.steps import COUNT, counter, kinds, notices, run
from veil.app import open_runtime
from veil.core.sessions import SessionInfo
from veil.core.tasks import TurnOptions
from veil.testing import ENGINES, Call, Fail, Think

EDIT = Call("edit_file", path="app.py", old_string="1 - 1", new_string="1 + 1")
PATCH = Call.patch("*** Update File: app.py", "@@", "-two = 1 - 1", "+two = 1 + 1")


@pytest.mark.parametrize("ways", list(product([*ENGINES, "responses"], repeat=2)), ids="-to-".join)
async def test_the_next_engine_finishes_the_turn(chain, project, ways):
    engines = [way.replace("responses", "openai") for way in ways]
    apis = {name: {"api": way} for name, way in zip("ab", ways, strict=True) if way == "responses"}
    (project / "app.py").write_text("two = 1 - 1\n")
    edit = PATCH if engines[0] == "codex-cli" else EDIT
    first = [[Think("Look first."), "Reading it.", Call("read_file", path="app.py")], edit, COUNT]

    def finish(seen):
        return "Fixed." if any("counted" in result for result in seen.results) else COUNT

    a, b = chain([*first, Fail.usage_limit()], finish, engines=engines, **apis)
    task, messages = await run("Fix app.py")

    assert (task.status, task.output, kinds(task)) == ("completed", "Fixed.", [("a", "quota"), ("b", None)])
    assert counter() == 1 and (project / "app.py").read_text() == "two = 1 + 1\n"
    assert [message.text for message in messages if message.role == "user"] == ["Fix app.py"]
    if engines[0] == "claude-cli":
        assert a.requests[0].offered("edit_file") == "Edit"
    (seen,) = b.requests
    assert seen.texts("user") == ["Fix app.py"] and seen.texts("assistant") == ["Reading it."]
    assert [call.name for call in seen.calls] == ["read_file", "edit_file", "bash"]
    assert all(seen.offered(call.name) for call in seen.calls) and not seen.flaws
    assert "1 - 1" in seen.results[0] and "1 + 1" in seen.calls[1].arguments["new_string"]
    (notice,) = notices(messages)
    assert (
        notice.startswith("a hit its usage limit") and "goes on, without another model's reasoning" in notice
    )


@pytest.mark.parametrize("engines", [ENGINES[1:], ENGINES[:0:-1], ENGINES[:2]], ids="-and-".join)
async def test_an_engine_that_returns_gets_what_it_missed_once(chain, engines):
    a, b = chain(
        [Call("bash", command="echo alpha$((1+1))"), "One.", "Three."],
        [Call("bash", command="echo beta$((1+2))"), "Two."],
        engines=engines,
    )
    async with open_runtime() as runtime, runtime.session() as session:
        await session.run("first", TurnOptions(provider="a"))
        bound = (await runtime.sessions.record(session.id)).external_session_id
        await session.run("second", TurnOptions(provider="b"))
        task = await session.run("third", TurnOptions(provider="a"))
        assert (await runtime.sessions.record(session.id)).external_session_id == bound
    assert task.output == "Three." and (bound is None) == (engines[0] == "openai")
    before, back = a.requests[1:]
    assert back.texts("user") == ["first", "second", "third"]
    for seen in back, b.requests[-1]:
        assert [result.strip() for result in seen.results] == ["alpha2", "beta3"]
    assert back.system == before.system and back.tools == before.tools
    said = [[item for item in seen.items if item.kind != "reminder"] for seen in (before, back)]
    assert said[1][: len(said[0])] == said[0]


@pytest.mark.parametrize("engine", ENGINES)
def test_any_history_reaches_the_model_whole(chain, project, engine):
    (model,) = chain(lambda seen: "Seen.", engines=[engine])

    async def go_on(history):
        async with open_runtime() as runtime:
            info = await runtime.sessions.add(SessionInfo(session_id="", cwd=str(project)), history[:-1])
            async with runtime.session(info.session_id) as session:
                return await session.run(history[-1].text)

    @settings(max_examples=25 if engine == "openai" else 6, phases=[Phase.generate])
    @given(histories().filter(lambda history: len(history) > 8))
    def check(history):
        task = anyio.run(go_on, history)
        seen = model.requests[-1]
        assert task.output == "Seen." and not seen.flaws
        shown = " ".join(str(item.call.arguments) if item.call else item.text for item in seen.items)
        assert [shown.count(token) for token in tokens_in(history)] == [1] * len(tokens_in(history))
        assert len(seen.images) == images_in(history) and "for people" not in seen and "private" not in shown

    check()
