import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from pydantic import BaseModel, field_validator

import veil
from veil.testing import ENGINES, Call, Fail

EXAMPLES = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/python.md").read_text(), re.S
)
SCRIPTS = [
    (["It adds numbers."], "It adds numbers.\n"),
    (["Read.", ["In ", "short."]], "[a]\nIn short.completed 4\n"),
    (
        [
            Call("stock", item="bolts"),
            lambda seen: Call("write_file", path="stock.txt", content=seen.results[0]),
            "Done.",
        ],
        "+42",
    ),
    (['{"approved": true}'], "True\n"),
    ([Call("write_file", path="hello.txt", content="Hi\n"), "Done."], "+Hi\n\nhello.txt deleted\n"),
]


@pytest.mark.parametrize(
    ("example", "scene"), list(zip(EXAMPLES, SCRIPTS, strict=True)), ids=range(len(SCRIPTS))
)
def test_the_documented_examples_run(chain, capsys, example, scene):
    replies, printed = scene
    chain(replies, mode="default")
    if "asyncio.run" not in example:
        body = textwrap.indent(example, "    ")
        example = f"import asyncio, veil\nasync def main():\n{body}\nasyncio.run(main())"
    exec(example, {"__name__": "example"})
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize("engine", ENGINES)
async def test_functions_and_callbacks_work_on_every_engine(chain, project, engine):
    async def double(number: int) -> int:
        """Twice a number."""
        return 2 * number

    async def refuse(approval):
        return veil.Decision("deny", "Not today.")

    calls = [Call("double", number=21), Call("bash", command="touch x"), Call("ask_user", question="Which?")]
    (model,) = chain([*calls, "Done."], engines=[engine], mode="default")
    async with veil.open_runtime(tools=[double], on_approval=refuse, on_question=lambda q: "Blue") as runtime:
        task = await runtime.run("go")
        assert (await runtime.task(task.task_id)).output == "Done." and len(task.denied) == 1
        assert [info.session_id for info in await runtime.sessions()] == [task.session_id]
        assert (await runtime.messages(task.session_id))[-1].text == "Done."
    doubled, denied, answered = model.requests[-1].results
    assert "42" in doubled and "Not today." in denied and "Blue" in answered and not (project / "x").exists()


async def test_a_rule_binds_a_function_too(chain):
    def launch() -> str:
        """Launch it."""
        raise AssertionError

    chain([Call("launch"), "No."], mode="default", permissions={"ask": ["launch"]})
    async with veil.open_runtime(tools=[launch]) as runtime:
        assert len((await runtime.run("go")).denied) == 1


async def test_leaving_a_stream_interrupts_the_turn_and_it_can_be_resumed(chain):
    chain([Call("bash", command="sleep 600"), "Done."])
    async with veil.open_runtime() as runtime, runtime.session() as session:
        async with session.stream("go") as stream:
            async for event in stream:
                if isinstance(event, veil.ToolStarted):
                    break
        assert stream.task.status == "interrupted"
        assert (await runtime.resume(stream.task.task_id)).output == "Done."
        with pytest.raises(veil.UsageError, match="empty"):
            async with session.stream("") as stream:
                await anext(aiter(stream), None)


async def test_no_valid_answer_raises_with_the_task(chain):
    class Even(BaseModel):
        number: int

        @field_validator("number")
        @classmethod
        def is_even(cls, number):
            assert number % 2 == 0
            return number

    chain(['{"number": 3}', Fail(401)])
    async with veil.open_runtime() as runtime:
        for status in "completed", "failed":
            with pytest.raises(veil.NoAnswer) as caught:
                await runtime.run_as(Even, "go")
            assert caught.value.task.status == status


async def test_mistakes_of_the_caller_are_named_and_approve_nothing(chain, project):
    chain([Call("bash", command="touch x")], mode="default")
    async with veil.open_runtime(on_approval=lambda approval: "no") as runtime:
        with pytest.raises(TypeError, match="max_steps"):
            await runtime.run("go", maxsteps=1)
        for wrong in {"permission_mode": "yolo"}, {"max_usd": float("nan")}:
            with pytest.raises(veil.UsageError):
                await runtime.run("go", **wrong)
        with pytest.raises(TypeError, match="must return"):
            await runtime.run("go")
    assert not (project / "x").exists()


def test_importing_veil_imports_nothing_else():
    program = "import sys, veil; from veil import process; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert not {"pydantic", "anyio", "sqlalchemy", "veil.api"} & set(loaded.split())
    assert all(hasattr(veil, name) for name in dir(veil)) and not hasattr(veil, "nothing")
