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
from veil.testing import Call, End, Fail, Raw, Think, chunk, script
from veil_engines.openai.chat_completions import ChatEncoder
from veil_engines.openai.repairs import RequestForm
from veil_engines.openai.responses import ResponsesEncoder

LIST = Call("list_dir")


def encoder(kind=ChatEncoder, brief=None, quirks=(), **settings):
    brief = brief or Brief(system_prompt="Hi.")
    return kind(OpenAIProvider(**settings), brief, RequestForm(quirks=frozenset(quirks)))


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
    schema = {"type": "object"}
    brief = Brief(system_prompt="", tools=(ToolSpec("a", "", schema, "read"),) * tools, output_schema=schema)
    sent = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
    body = json.loads(encoder(brief=brief, base_url=base_url).body([]))
    assert body.get("response_format") == (sent if enforced else None)
    assert b"response_format" not in encoder(
        brief=brief, base_url=base_url, quirks=["no_output_schema"]
    ).body([])


def test_extra_body_adds_and_removes_but_cannot_replace_the_conversation():
    extra = {"temperature": 0, "stream_options": None, "stream": False, "messages": []}
    body = encoder(extra_body=extra).body([])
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
    history = [Message("user", (Text("Go."),)), *step(0, [1, 0])]

    def roles(*quirks):
        return [
            message["role"] for message in json.loads(encoder(quirks=quirks).body(history))["messages"][1:]
        ]

    assert roles() == ["user", "assistant", "tool", "tool", "user"]
    assert roles("alternate_roles") == ["user", "assistant", "tool", "tool", "assistant", "user"]


@given(
    st.lists(st.lists(st.integers(0, 2), max_size=3), max_size=5),
    st.lists(st.integers(0, 20)),
    st.fixed_dictionaries(
        {
            "kind": st.sampled_from([ChatEncoder, ResponsesEncoder]),
            "model": st.sampled_from(["gpt", "claude"]),
            "quirks": st.sampled_from([[], ["alternate_roles"]]),
        }
    ),
)
def test_the_cache_never_changes_the_bytes(steps, lengths, options):
    history = [Message("user", (Text("Go."),))]
    for number, images in enumerate(steps):
        history += step(number, images) if images else [Message("user", (Text(f"Steer {number}."),))]
    cached = encoder(**options)
    for length in lengths:
        view = history[length % 2 : length]
        assert cached.body(view) == encoder(**options).body(view)
    sent = json.dumps(json.loads(cached.body(history)))
    assert sent.count("data:image/png") == sum(map(sum, steps))
    assert sent.count('"made_up_"') == sum(map(len, steps))


@pytest.mark.parametrize("vendor", ["anthropic", "openrouter"])
async def test_claude_behind_a_gateway_is_cached_and_gets_its_signed_thinking_back(serve, run, vendor):
    prices = {"input": 1, "output": 0, "cached_input": 0.1, "cache_write": 1.25}
    replies = [Think("A"), Think("b."), LIST, End(input_tokens=1000)], ["Done.", End(input_tokens=1200)]
    model = serve(*replies, vendor=vendor, model="anthropic/claude-opus-5-6", prices=prices)
    task, _ = await run()
    assert (task.usage.cached_tokens, task.usage.cache_write_tokens) == (1000, 1200)
    assert task.usage.cost_usd == pytest.approx((1200 * 1.25 + 1000 * 0.1) / 1e6)
    _, second = model.requests
    assert [block["thinking"] for block in said(second)[0]["thinking_blocks"]] == ["Ab."]
    marked = ["cache_control" in json.dumps(message) for message in second.body["messages"]]
    assert marked == [True, False, False, True]


def test_openrouter_gets_one_session_id_for_a_conversation():
    def sent(history, base_url="https://openrouter.ai/api/v1"):
        return json.loads(encoder(base_url=base_url).body(history)).get("session_id")

    one, other = [Message("user", (Text("One."),))], [Message("user", (Text("Two."),))]
    assert sent(one) == sent(one + other) != sent(other)
    assert sent(one, "http://localhost/v1") is None
