"""The Responses form, and how a provider comes to use it. The contract suite runs on it too."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.openai.test_reply import damaged, values
from tests.runtime.steps import COUNT, counter
from tests.support import configure
from veil.core.engine import Brief
from veil.core.errors import EngineError
from veil.core.messages import Reasoning, Text, ToolCall
from veil.core.usage import Usage
from veil.settings.providers import OpenAIProvider
from veil.testing import Call, Fail, Raw, Think, script
from veil_engines.openai import responses
from veil_engines.openai.repairs import RequestForm
from veil_engines.openai.responses import ResponsesEncoder, ResponsesReply, prefers_responses

AZURE = "https://acme.openai.azure.com/openai"


def forms(model):
    return ["responses" if "input" in seen.body else "chat" for seen in model.requests]


@pytest.mark.parametrize(
    ("settings", "preferred"),
    [
        ({}, True),
        ({"extra_body": {"service_tier": "flex", "stream_options": None}}, True),
        ({"extra_body": {"max_completion_tokens": 100}}, False),
        ({"base_url": f"{AZURE}/v1/"}, True),
        ({"base_url": f"{AZURE}/deployments/mine?api-version=2024-10-21"}, False),
        ({"base_url": "https://api.openai.com.example.org/v1"}, False),
        ({"base_url": "http://localhost:11434/v1"}, False),
        ({"base_url": "http://localhost:4000/v1/responses"}, True),
    ],
)
def test_who_starts_on_responses(settings, preferred):
    assert prefers_responses(OpenAIProvider(**settings)) == preferred


async def test_a_refusal_moves_released_settings_to_responses_for_the_session(serve, run, notices):
    extra = {"max_completion_tokens": 900, "seed": 1, "reasoning_effort": "low", "temperature": 1}
    model = serve(COUNT, "One.", "Two.", vendor="openai", extra_body=extra)
    task, _ = await run()
    task, _ = await run(after=task)
    assert (task.output, counter(), forms(model)) == ("Two.", 1, ["chat", *["responses"] * 3])
    last = model.requests[-1]
    assert (last.body["max_output_tokens"], last.effort, last.body["temperature"]) == (900, "low", 1)
    (notice,) = notices
    assert '"api": "responses"' in notice


async def test_the_api_setting_is_final(serve, run):
    model = serve(vendor="openai", api="chat")
    task, _ = await run()
    assert "/v1/responses" in task.error.message and forms(model) == ["chat"]


async def test_a_server_without_the_route_stays_on_chat_completions(serve, run, monkeypatch):
    monkeypatch.setattr(responses, "is_openai", lambda provider: True)  # no test can be at that address
    model = serve(Fail(404, "not_found", "Resource not found"), Call("list_dir"), "Done.")
    assert (await run())[0].output == "Done."
    assert forms(model) == ["responses", "chat", "chat"]


async def test_reasoning_is_not_stored_there_and_goes_back_only_to_its_writer(model, run):
    configure(providers={name: model.provider(model=name, api="responses") for name in "ab"})
    model.reply = script([Think("Hm."), "Looking.", Call("list_dir")], "One.", "Two.", "Three.")
    task, _ = await run()
    await run(after=task)
    await run(after=task, provider="b")
    own, other = (seen.body for seen in model.requests[2:])
    assert (own["store"], own["include"]) == (False, ["reasoning.encrypted_content"])
    assert [item.get("phase") or item["type"] for item in own["input"]] == [
        *("message", "reasoning", "commentary", "function_call", "function_call_output"),
        *("final_answer", "message"),
    ]
    assert own["input"][1]["encrypted_content"] and "encrypted_content" not in json.dumps(other["input"])
    assert not any(tool["strict"] for tool in own["tools"])


def test_an_output_schema_and_what_extra_body_adds_to_its_group():
    provider = OpenAIProvider(
        effort="high", extra_body={"text": {"verbosity": "low"}, "reasoning": {"summary": None}}
    )
    brief = Brief(system_prompt="", output_schema={"type": "object"})
    body = json.loads(ResponsesEncoder(provider, brief, RequestForm()).body([]))
    format = {"type": "json_schema", "name": "answer", "strict": True, "schema": {"type": "object"}}
    assert (body["text"], body["reasoning"]) == ({"format": format, "verbosity": "low"}, {"effort": "high"})


CALL = {"type": "function_call", "call_id": "x", "name": "bash", "arguments": json.dumps(COUNT.arguments)}
WHOLE = {
    "object": "response",
    "status": "completed",
    "output": [
        {"type": "reasoning", "summary": [{"text": "Hm."}], "encrypted_content": "x"},
        {"type": "message", "phase": "commentary", "content": [{"type": "output_text", "text": "On it."}]},
        CALL,
    ],
    "usage": {"input_tokens": 9, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 4}},
}


def done(item):
    return {"type": "response.output_item.done", "item": item}


@pytest.mark.parametrize("streamed", [None, 0, 1, 3])
def test_each_item_counts_once_wherever_it_comes(streamed):
    ending = {"type": "response.completed", "response": WHOLE}
    events = [WHOLE] if streamed is None else [*map(done, WHOLE["output"][:streamed]), ending]
    reply = ResponsesReply()
    shown = [delta.text for event in events for delta in reply.add(json.dumps(event))]
    assert reply.said().parts == (Reasoning("Hm."), Text("On it."), ToolCall("x", "bash", COUNT.arguments))
    assert (shown, reply.usage, reply.finished) == (["Hm.", "On it."], Usage(9, 2, 4), True)


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        ([], "transient"),
        ([{"type": "error", "code": "rate_limit_exceeded", "message": "Slow down."}], "rate_limit"),
        ([{"type": "response.failed", "response": {"error": {"code": "insufficient_quota"}}}], "quota"),
    ],
)
async def test_a_call_of_a_failed_stream_never_runs(serve, run, ending, kind):
    serve(Raw([done(CALL), *ending]), api="responses")
    assert ((await run())[0].attempts[0].error.kind, counter()) == (kind, 0)


async def test_a_call_that_is_sent_twice_runs_once(serve, run):
    serve([COUNT.with_id("x")] * 2, "Done.", api="responses")
    assert ((await run())[0].output, counter()) == ("Done.", 1)


@given(values | st.just("\ud800"), st.randoms(use_true_random=True))
def test_a_damaged_response_gives_a_storable_reply_or_a_classified_failure(junk, random):
    for _ in range(5):
        reply = ResponsesReply()
        try:
            reply.add(json.dumps(damaged(WHOLE, junk, random)))
        except EngineError as error:
            assert str(error).encode()
        assert json.dumps([str(reply.said().parts), reply.said().opaque], allow_nan=False)
