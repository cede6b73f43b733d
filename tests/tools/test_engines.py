"""Added tools through the whole runtime, on the real engines and a scripted model."""

import pytest

from tests.support import configure
from tests.tools.test_mcp import SMALL
from veil.app import open_runtime
from veil.testing import ENGINES, Call, ScriptedModel, script


@pytest.mark.parametrize("engine", ENGINES)
async def test_a_deferred_tool_is_found_activated_and_called(engine):
    many = SMALL | {"env": {"SPARE_TOOLS": "100"}}
    reply = script(
        Call("tool_search", query="echo"),
        Call("tool_activate", names=["mcp__s__echo"]),
        Call("mcp__s__echo", text="hello"),
        "done",
    )
    with ScriptedModel(reply) as model:
        configure(providers={"only": model.provider(engine)}, mcp_servers={"s": many})
        async with open_runtime() as runtime, runtime.session() as session:
            task = await session.run("Say hello through the server.")
    assert (task.status, task.output) == ("completed", "done"), task
    first, last = model.requests[0], model.requests[-1]
    assert [name for name in first.tools if "mcp__" in name] == []
    assert [name for name in last.tools if "mcp__" in name] == ["mcp__s__echo"]
    assert "mcp__s__echo: echo" in last.results[0] and last.results[2].startswith("hello")
