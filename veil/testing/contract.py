"""What every engine must do, as pytest tests that run it through the real runtime.

```python
class TestAcme(EngineContract):
    def provider(self, model):
        return {"type": "acme", "base_url": model.url, "model": "acme-1"}
```

To leave out what an engine cannot do, set that test to None in the subclass.
"""

import json
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
import pytest

from veil.app import open_runtime
from veil.core.events import Event, ReasoningDelta, TextDelta
from veil.core.messages import Image, JsonObject
from veil.core.tasks import Task, TurnOptions
from veil.runtime.session import Session
from veil.testing.actions import Call, End, Fail, Pause, Reply, Say, Think
from veil.testing.seen import Seen, script
from veil.testing.server import ScriptedModel

_PIXEL = Image(
    "image/png",
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg==",
)
_COUNT = Call("bash", command="echo ran >> counter; echo counted")
_PATIENCE = 60


class EngineContract:
    """Subclass it under a name that starts with `Test`, and define `provider`.

    Each test gets an environment with only PATH, a throwaway HOME, and a project folder of its own.
    """

    pytestmark = pytest.mark.anyio

    other_model = "other-model"
    """A second model that the engine accepts."""

    def provider(self, model: ScriptedModel) -> JsonObject:
        """The entry for `providers` that sends the engine to `model`."""
        raise NotImplementedError

    @pytest.fixture
    def anyio_backend(self) -> str:
        return "asyncio"

    @pytest.fixture
    def model(self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[ScriptedModel]:
        for name in [name for name in os.environ if name != "PATH" and not name.startswith("PYTEST_")]:
            monkeypatch.delenv(name)
        for folder in ("home", "tmp", "project"):
            (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
        monkeypatch.chdir(tmp_path / "project")
        with ScriptedModel(script()) as model:
            yield model
        assert model.flaws == []

    @asynccontextmanager
    async def session(
        self, model: ScriptedModel, id: str | None = None, **overrides: Any
    ) -> AsyncIterator[Session]:
        """A session in a fresh runtime, with this provider alone and every tool allowed."""
        settings = {
            "providers": {"tested": self.provider(model) | {"max_retries": 0} | overrides},
            "routing": {"default": "tested"},
            "permissions": {"mode": "bypassPermissions"},
        }
        path = Path.home() / ".veil" / "settings.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(settings))
        async with open_runtime() as runtime, runtime.session(id) as session:
            yield session

    async def test_text_and_reasoning_stream(self, model: ScriptedModel) -> None:
        shown, events = threading.Event(), list[Event]()

        def listen(event: Event) -> None:
            events.append(event)
            if isinstance(event, TextDelta):
                shown.set()

        # The reply goes on only once its beginning has reached the listener.
        model.reply = script([Think("Let me "), Think("see."), Say("Grüße, "), Pause(shown), Say("世界 🌍")])
        async with self.session(model) as session:
            session.subscribe(listen)
            await _answer(session, "Greet the world.", "Grüße, 世界 🌍")
        assert "".join(event.text for event in events if isinstance(event, TextDelta)) == "Grüße, 世界 🌍"
        assert "".join(event.text for event in events if isinstance(event, ReasoningDelta)) == "Let me see."
        assert model.requests[0].texts("user") == ["Greet the world."]

    async def test_tools_run_once_and_are_stored(self, model: ScriptedModel) -> None:
        Path("a.txt").write_text("alpha\n")
        edit = Call("edit_file", path="a.txt", old_string="alpha", new_string="beta")
        fails = Call("bash", command="echo broken; exit 3")
        model.reply = script(["Looking.", Call("read_file", path="a.txt"), _COUNT], edit, fails, "Done.")
        async with self.session(model) as session:
            await _answer(session, "Change it.", "Done.")
            calls = [call for message in session.messages for call in message.calls]
            results = {result.call_id: result for message in session.messages for result in message.results}
        assert (Path("a.txt").read_text(), Path("counter").read_text()) == ("beta\n", "ran\n")
        assert [call.name for call in calls] == ["read_file", "bash", "edit_file", "bash"]
        assert [results[call.id].is_error for call in calls] == [False, False, False, True]
        assert all(word in "".join(model.requests[-1].results) for word in ("alpha", "counted", "broken"))
        assert model.requests[-1].texts("assistant") == ["Looking."]

    async def test_turns_add_up_also_in_a_fresh_runtime(self, model: ScriptedModel) -> None:
        model.reply = script(_COUNT, "First.", "Second.", "Third.")
        async with self.session(model) as session:
            await _answer(session, "one", "First.")
            await _answer(session, "two", "Second.")
        async with self.session(model, session.id) as session:
            await _answer(session, "three", "Third.")
        last = model.requests[-1]
        assert last.texts("user") == ["one", "two", "three"]
        assert last.texts("assistant") == ["First.", "Second."]
        assert last.calls == [_COUNT]
        assert "counted" in last.results[0]
        assert Path("counter").read_text() == "ran\n"

    async def test_interrupt_in_a_reply(self, model: ScriptedModel) -> None:
        model.reply = script(["Once upon", Fail.stall()], "Fresh.")
        async with self.session(model) as session:

            def listen(event: Event) -> None:
                if isinstance(event, TextDelta) and "Once" in event.text:
                    session.interrupt()

            session.subscribe(listen)
            assert (await session.run("Tell a story.")).status == "interrupted"
            await _answer(session, "Something else.", "Fresh.")
        assert model.requests[-1].prompt.endswith("Something else.")

    async def test_interrupt_in_a_tool(self, model: ScriptedModel) -> None:
        model.reply = script(_COUNT, Call("bash", command="touch started; sleep 600"), "Fresh.")
        async with self.session(model) as session:
            task = await _run_and_once_started(session, "Work.", session.interrupt)
            assert task.status == "interrupted"
            await _answer(session, "Something else.", "Fresh.")
            results = [result for message in session.messages for result in message.results]
        assert [result.is_error for result in results] == [False, True]
        assert len(model.requests[-1].results) == 2
        assert "counted" in model.requests[-1].results[0]

    async def test_steering_reaches_the_next_step(self, model: ScriptedModel) -> None:
        def steered(seen: Seen) -> Reply:
            return "In blue." if "Make it blue." in seen else "In red."

        model.reply = script(
            Call("bash", command="touch started; until [ -e go ]; do sleep 0.02; done"), steered
        )
        async with self.session(model) as session:

            def steer() -> None:
                session.steer("Make it blue.")
                Path("go").touch()

            task = await _run_and_once_started(session, "Paint it.", steer)
            assert (task.status, task.output) == ("completed", "In blue."), task.error
            assert [m.text for m in session.messages if m.role == "user"] == ["Paint it.", "Make it blue."]

    async def test_change_of_model(self, model: ScriptedModel) -> None:
        model.reply = script("First.", "Second.")
        async with self.session(model) as session:
            await _answer(session, "one", "First.")
            task = await _answer(session, "two", "Second.", TurnOptions(model=self.other_model))
        assert [seen.model for seen in model.requests] == [self.provider(model)["model"], self.other_model]
        assert task.model == self.other_model
        assert model.requests[-1].texts("assistant") == ["First."]

    async def test_effort(self, model: ScriptedModel) -> None:
        model.reply = lambda seen: str(seen.effort)
        async with self.session(model, effort="low") as session:
            await _answer(session, "one", "low")
            await _answer(session, "two", "high", TurnOptions(effort="high"))
            await _answer(session, "three", "low")

    async def test_images_in_prompts_and_results(self, model: ScriptedModel) -> None:
        command = f"echo {_PIXEL.data} | base64 -d > pixel.png"
        model.reply = script(Call("bash", command=command), Call("read_file", path="pixel.png"), "Red.")
        async with self.session(model) as session:
            task = await session.run("Compare them.", images=(_PIXEL,))
        assert task.status == "completed", task.error
        assert [len(seen.images) for seen in model.requests] == [1, 1, 2]

    async def test_each_turn_is_charged_its_own_share(self, model: ScriptedModel) -> None:
        step = End(input_tokens=1000, cached_tokens=400, output_tokens=50)
        model.reply = script([_COUNT, step], ["First.", step], ["Second.", step], ["Third.", step])
        prices = {"input": 10, "cached_input": 1, "output": 100}
        async with self.session(model, prices=prices) as session:
            tasks = [await _answer(session, "one", "First."), await _answer(session, "two", "Second.")]
        async with self.session(model, session.id, prices=prices) as session:
            tasks.append(await _answer(session, "three", "Third."))
        for task, steps in zip(tasks, (2, 1, 1), strict=True):
            tokens = (task.usage.input_tokens, task.usage.cached_tokens, task.usage.output_tokens)
            assert (task.steps, *tokens) == (steps, 1000 * steps, 400 * steps, 50 * steps)
            assert task.usage.cost_usd == pytest.approx(0.0114 * steps)

    @pytest.mark.parametrize(
        ("reply", "kinds"),
        [
            pytest.param(Fail(401), {"auth"}, id="401"),
            pytest.param(Fail(429), {"rate_limit"}, id="429"),
            pytest.param(Fail(500), {"transient"}, id="500"),
            # Behind an API key, Anthropic's usage limit is a rate limit with a long wait.
            pytest.param(Fail.usage_limit(), {"quota", "rate_limit"}, id="usage limit"),
            pytest.param(["Half an", Fail.cut()], {"transient"}, id="cut"),
            pytest.param(["Half an", Fail.malformed()], {"transient", "crashed"}, id="malformed"),
            pytest.param(["Half an", Fail.error_event()], {"transient"}, id="error event"),
            pytest.param(Fail.overflow(), {"overflow"}, id="overflow"),
        ],
    )
    async def test_failures_are_classified(self, model: ScriptedModel, reply: Reply, kinds: set[str]) -> None:
        model.reply = script(reply, "Recovered.")
        async with self.session(model) as session:
            task = await session.run("one")
            assert task.status == "failed"
            assert task.attempts[0].error is not None
            assert task.attempts[0].error.kind in kinds
            assert len(model.requests) == 1, "an engine must not retry"
            await _answer(session, "two", "Recovered.")
        words = " ".join(model.requests[-1].texts("user")).split()
        assert [word for word in words if word in ("one", "two")] == ["one", "two"]

    async def test_pings_do_not_feed_the_watchdog(self, model: ScriptedModel) -> None:
        model.reply = lambda seen: ["Half an", Fail.stall()]
        async with self.session(model, idle_timeout=1) as session:
            task = await session.run("one")
        assert task.attempts[0].error is not None
        assert (task.status, task.attempts[0].error.kind) == ("failed", "silent")


async def _answer(session: Session, prompt: str, expected: str, options: TurnOptions | None = None) -> Task:
    with anyio.fail_after(_PATIENCE):
        task = await session.run(prompt, options or TurnOptions())
    assert (task.status, task.output) == ("completed", expected), task
    return task


async def _run_and_once_started(session: Session, prompt: str, act: Callable[[], object]) -> Task:
    """Run a turn, and act when its tool has made the file `started`."""

    async def watch() -> None:
        while not Path("started").exists():
            await anyio.sleep(0.02)
        act()

    with anyio.fail_after(_PATIENCE):
        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            task = await session.run(prompt)
            group.cancel_scope.cancel()
    return task
