"""A request of a real CLI is refused for a schema or for its size, in words that Veil may not know."""

import json

import pytest

from tests.runtime.steps import kinds, run
from veil.app import open_runtime
from veil.core.messages import Notice
from veil.testing import Call, Fail
from veil.testing.vendors import count_tokens
from veil.tools.function import Arguments, tool

ZORP = Fail(400, message="Zorp.")
CLIS = pytest.mark.parametrize("engine", ["claude-cli", "codex-cli"])


class Order(Arguments):
    flavour: str


@tool(Order, "unknown")
async def scoop(order, context):
    """Serve ice cream."""
    return f"One {order.flavour}."


@CLIS
async def test_a_refused_schema_is_given_in_words_and_the_tool_still_works(chain, engine):
    def reply(seen):
        if '"flavour": {' in json.dumps(seen.body):
            return ZORP
        return seen.results[-1] if seen.results else Call("scoop", flavour="plum")

    (model,), events = chain(reply, engines=[engine]), []
    async with open_runtime(tools=[scoop]) as runtime, runtime.session() as session:
        session.subscribe(events.append)
        task = await session.run("Go")
        assert sum(len(message.calls) for message in session.messages) == 1  # a probe's call does not run
    assert (task.output, task.steps) == ("One plum.", 2)
    assert "flavour" in json.dumps(model.requests[-1].body).partition("follow this JSON Schema")[2]
    (warning,) = [event.text for event in events if isinstance(event, Notice) and event.kind == "warning"]
    assert "in words" in warning and "Zorp." in warning


@pytest.mark.parametrize(
    ("engine", "words"),
    [("claude-cli", "Zorp."), ("codex-cli", "Zorp."), ("claude-cli", "Prompt exceeds max length")],
)
async def test_a_refusal_for_size_leads_to_a_smaller_history(chain, engine, words):
    calls = [Call("bash", command=f"echo {n}; seq 100000 103900") for n in range(8)]
    _, model = chain(
        [*calls, Fail.usage_limit()],
        lambda seen: Fail(400, message=words) if count_tokens(seen) > 45_000 else "Done.",
        engines=["openai", engine],
    )
    task, _ = await run()
    assert (task.output, kinds(task)) == ("Done.", [("a", "quota"), ("b", None)])
    assert any("the word OK" in seen.prompt for seen in model.requests) == (words == "Zorp.")


async def test_moderation_is_not_worked_around(chain):
    (model,) = chain(
        lambda seen: Fail(400, message="Output blocked by content filtering policy"), engines=["codex-cli"]
    )
    task, _ = await run("word " * 30_000)
    assert (task.error.kind, len(model.requests)) == ("rejected", 1)
