"""What is sent: vendor data back to its origin, and a form that a picky server takes."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import configure
from veil.core.engine import Brief
from veil.core.messages import Image, Message, Text, ToolCall, ToolResult
from veil.core.tools import ToolSpec
from veil.settings.providers import OpenAIProvider
from veil.testing import Call, Fail, Raw, Think, chunk, script
from veil_engines.openai.request import Requests

LIST = Call("list_dir")


def said(seen):
    return [message for message in seen.body["messages"] if message["role"] == "assistant"]


def two_providers(model):
    configure(providers={"a": model.provider(model="a"), "b": model.provider(model="b")})


async def test_vendor_data_goes_back_in_place_and_only_to_its_origin(model, run):
    two_providers(model)
    fields = {"reasoning_content": "Hm.", "reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}]}
    signature = {"google": {"thought_signature": "sealed"}}
    calls = [
        {"id": id, "type": "function", "function": {"name": "list_dir", "arguments": "{}"}} for id in "xy"
    ]
    calls[1]["extra_content"] = signature
    model.reply = script(
        Raw([chunk(fields), chunk({"tool_calls": calls}, "tool_calls")]), "One.", "Two.", "Three."
    )
    task, _ = await run()
    await run(after=task)
    await run(after=task, provider="b")
    expected = {"role": "assistant", "content": None, **fields, "tool_calls": calls}
    assert said(model.requests[1])[0] == said(model.requests[2])[0] == expected
    assert not re.search("reasoning|sealed", json.dumps(said(model.requests[3])))


def wants_reasoning(seen):
    if any(message.get("tool_calls") and not message.get("reasoning_content") for message in said(seen)):
        return (
            "thinking is enabled but reasoning_content is missing in assistant tool call message at index 2"
        )
    return None


def refuses_reasoning(seen):
    if any("reasoning_content" in message for message in said(seen)):
        return "'messages.2': property 'reasoning_content' is unsupported"
    return None


def wants_signatures(seen):
    if any("extra_content" not in m["tool_calls"][0] for m in said(seen)[:1]):
        return "Function call is missing a thought_signature in functionCall parts."
    return None


def wants_plain_ids(seen):
    odd = [call.id for call in seen.calls if not re.fullmatch("[a-zA-Z0-9]{9}", call.id)]
    return f"Tool call id was {odd[0]} but must be a-z, A-Z, 0-9, with a length of 9." if odd else None


def refuses_stream_options(seen):
    return "Unrecognized request argument: stream_options" if "stream_options" in seen.body else None


@pytest.mark.parametrize(
    ("complaint", "refusals"),
    [
        (wants_reasoning, 1),
        (refuses_reasoning, 2),
        (wants_signatures, 1),
        (wants_plain_ids, 1),
        (refuses_stream_options, 1),
    ],
)
async def test_a_picky_server_takes_the_turn_over(model, run, complaint, refusals):
    two_providers(model)
    odd = [LIST.with_id("functions.Bash:0"), LIST.with_id("x" * 40)]
    a = script([Think("Mine."), *odd], Fail.usage_limit())
    b = script([Think("Also mine."), LIST], [Think("Still."), Call("todo_read")], "Done.")

    def reply(seen):
        if seen.model == "a":
            return a(seen)
        return Fail(400, message=words) if (words := complaint(seen)) else b(seen)

    model.reply = reply
    task, messages = await run()
    assert (task.status, task.provider) == ("completed", "b"), task.error
    assert len(model.requests) == 5 + refusals
    assert len(model.requests[-1].results) == 4
    assert "Mine." not in model.requests[-1]
    stored = next(message for message in messages if message.calls)
    assert [call.id for call in stored.calls] == [call.id for call in odd]
    assert stored.opaque == {"message": {"reasoning_content": "Mine."}}


async def test_a_refusal_that_no_form_meets_is_reported(model, run):
    model.reply = script(LIST, *[Fail(400, message="reasoning_content is all wrong")] * 9)
    task, _ = await run()
    assert (task.status, task.error.kind) == ("failed", "rejected")
    assert len(model.requests) <= 4


@pytest.mark.parametrize(
    ("base_url", "tools", "enforced"),
    [
        ("https://api.openai.com/v1", 1, True),
        ("http://localhost/v1", 0, True),
        ("http://localhost/v1", 1, False),
    ],
)
def test_an_output_schema_is_enforced_only_where_that_leaves_the_tools_usable(base_url, tools, enforced):
    requests, schema = Requests(OpenAIProvider(base_url=base_url)), {"type": "object"}
    brief = Brief(system_prompt="", tools=(ToolSpec("a", "", schema, "read"),) * tools, output_schema=schema)
    sent = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
    assert json.loads(requests.body(brief, [])).get("response_format") == (sent if enforced else None)
    assert requests.adapt("This response_format type is unavailable now") == enforced
    assert b"response_format" not in requests.body(brief, [])


def test_extra_body_adds_and_removes_but_cannot_replace_the_conversation():
    extra = {"temperature": 0, "stream_options": None, "stream": False, "messages": []}
    body = Requests(OpenAIProvider(extra_body=extra)).body(Brief(system_prompt="Hi."), [])
    assert json.loads(body) == {
        "temperature": 0,
        "stream": True,
        "messages": [{"role": "system", "content": "Hi."}],
    }


def step(number, images):
    ids = [f"{number}_{position}" for position in range(len(images))]
    results = (
        ToolResult(id, "", images=(Image("image/png", id),) * n) for id, n in zip(ids, images, strict=True)
    )
    calls = tuple(ToolCall(id, "made up!", {"text": "\ud800"}) for id in ids)
    return [Message("assistant", calls), *(Message("tool", (result,)) for result in results)]


def test_images_follow_the_last_result_and_a_server_may_want_a_reply_between():
    requests, brief = Requests(OpenAIProvider()), Brief(system_prompt="")
    history = [Message("user", (Text("Go."),)), *step(0, [1, 0])]

    def roles():
        return [message["role"] for message in json.loads(requests.body(brief, history))["messages"]]

    assert roles() == ["user", "assistant", "tool", "tool", "user"]
    assert requests.adapt("Unexpected role 'user' after role 'tool'")
    assert roles() == ["user", "assistant", "tool", "tool", "assistant", "user"]


@given(st.lists(st.lists(st.integers(0, 2), max_size=3), max_size=5), st.lists(st.integers(0, 20)))
def test_the_cache_never_changes_the_bytes(steps, lengths):
    history = [Message("user", (Text("Go."),))]
    for number, images in enumerate(steps):
        history += step(number, images) if images else [Message("user", (Text(f"Steer {number}."),))]
    cached, brief = Requests(OpenAIProvider()), Brief(system_prompt="Hi.")
    for length in lengths:
        view = history[length % 2 : length]
        assert cached.body(brief, view) == Requests(OpenAIProvider()).body(brief, view)
    messages = json.loads(cached.body(brief, history))["messages"]
    assert json.dumps(messages).count("data:image/png") == sum(map(sum, steps))
    assert all(call["function"]["name"] == "made_up_" for m in messages for call in m.get("tool_calls", ()))
