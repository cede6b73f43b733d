"""The event reader, fed the frames of a real run after they have been damaged."""

import copy
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from veil.core.encoding import dumps, loads
from veil.core.errors import EngineError
from veil.core.events import Said
from veil.core.messages import Notice, Reasoning, Text, ToolCall, ToolResult
from veil.core.usage import Quota, Usage
from veil_engines.claude.reader import FrameReader, ModelStep, SelfCompaction, TurnResult
from veil_engines.claude.toolset import Toolset


def streamed(kind, **fields):
    return {"type": "stream_event", "event": {"type": kind, **fields}}


def block(**fields):
    return {"type": "assistant", "message": {"model": "m", "content": [fields]}}


TOKENS = {"input_tokens": 5, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 100}
QUESTIONS = [{"question": "Which?", "options": [{"label": "a"}, {"label": "b"}]}]
HUNK = {"oldStart": 1, "oldLines": 1, "newStart": 1, "newLines": 1, "lines": ["-a", "+b"]}
RESULT = {"type": "result", "subtype": "success", "is_error": False}
FAILED = RESULT | {"is_error": True, "result": "No.", "errors": ["No."]}
RUN = [
    {"type": "system", "subtype": "init"},
    {"type": "system", "subtype": "compact_boundary", "compact_metadata": {"pre_tokens": 9000}},
    {
        "type": "user",
        "message": {"content": "So.\nSummary:\nGist.\nContinue the conversation from here."},
    },
    {
        "type": "rate_limit_event",
        "rate_limit_info": {"status": "allowed_warning", "rateLimitType": "five_hour", "utilization": 0.9},
    },
    streamed("message_start", message={"model": "m", "usage": TOKENS | {"output_tokens": 1}}),
    streamed("content_block_delta", delta={"type": "thinking_delta", "thinking": "Hm."}),
    block(type="thinking", thinking="Hm.", signature="s"),
    streamed("content_block_delta", delta={"type": "text_delta", "text": "Hi."}),
    block(type="text", text="Hi."),
    block(type="tool_use", id="1", name="Grep", input={"pattern": "x", "path": " a/../b ", "-A": 2}),
    block(type="tool_use", id="2", name="Glob", input={"pattern": "/srv/*/a"}),
    block(type="tool_use", id="3", name="AskUserQuestion", input={"questions": QUESTIONS}),
    block(type="tool_use", id="4", name="Bash", input={"__unparsedToolInput": {"raw": "{"}}),
    {
        "type": "user",
        "message": {"content": [{"type": "tool_result", "tool_use_id": "4", "content": "ok"}]},
        "tool_use_result": {"filePath": "f", "structuredPatch": [HUNK]},
    },
    streamed("message_delta", delta={"stop_reason": "tool_use"}, usage={"output_tokens": 7}),
    streamed("message_stop"),
    RESULT
    | {
        "total_cost_usd": 9,
        "modelUsage": {"m": {"contextWindow": 1000}},
        "model_usage_since_last_result": {"m": {"costUSD": 0.25}, "small": {"costUSD": 0.5}},
    },
    {"type": "rate_limit_event", "rate_limit_info": {"status": "rejected", "resetsAt": 5}},
    {"type": "assistant", "error": "rate_limit"},
    FAILED | {"api_error_status": 429, "api_error_type": "x", "terminal_reason": "api_error"},
]


RETRY = {
    "type": "system",
    "subtype": "api_retry",
    "retry_delay_ms": 5000,
    "error_status": 429,
    "error": "rate_limit",
    "usage_limit": {"rate_limit_type": "five_hour", "resets_at": 5},
}


def read(frames, resumed=False):
    reader = FrameReader("claude", Toolset.bare(), resumed=resumed)
    for frame in frames:
        yield from reader.read(frame)


def test_a_whole_run_is_read_in_veils_terms():
    compaction, quota, limit, _, _, step, early, ended = read(RUN[:-3])
    assert (compaction.tokens, compaction.summary) == (9000, "Gist.")
    assert limit == Notice("rate_limit", "Claude's five-hour limit is 90% used.")
    assert (quota.quota, quota.paid_until) == ((Quota("five_hour", 90),), None)
    assert step.said.parts == (
        Reasoning("Hm."),
        Text("Hi."),
        ToolCall(
            "1", "grep", {"pattern": "x", "path": "b", "output_mode": "files_with_matches", "context": 2}
        ),
        ToolCall("2", "glob", {"pattern": "*/a", "path": "/srv"}),
        ToolCall("3", "ask_user", {"question": "Which?", "options": ["a", "b"]}),
        ToolCall("4", "bash", {}, malformed="{"),
    )
    assert step.usage == Usage(125, 7, 20, cache_write_tokens=100)
    assert early == ToolResult("4", "ok", diff="--- f\n+++ f\n@@ -1,1 +1,1 @@\n-a\n+b\n")
    assert ended == TurnResult(0.75, 1000)


@pytest.mark.parametrize(
    ("flag", "fields", "kind"),
    [
        ("rate_limit", {"api_error_status": 429}, "rate_limit"),
        ("rate_limit", {}, "rate_limit"),
        ("authentication_failed", {"api_error_status": 403, "api_error_type": "quota_exceeded"}, "quota"),
        ("billing_error", {"api_error_status": 400}, "quota"),
        ("invalid_request", {"api_error_status": 400, "terminal_reason": "prompt_too_long"}, "overflow"),
        ("invalid_request", {}, "rejected"),
        ("server_error", {"api_error_status": 529}, "transient"),
        ("some_new_flag", {"result": "You have hit your usage limit."}, "transient"),
    ],
)
def test_flags_and_status_decide_the_kind_of_a_failure(flag, fields, kind):
    with pytest.raises(EngineError) as caught:
        list(read([{"type": "assistant", "error": flag}, FAILED | fields]))
    assert caught.value.kind == kind


def test_a_failure_before_the_session_has_loaded_means_that_it_is_lost():
    with pytest.raises(EngineError) as caught:
        list(read([FAILED], resumed=True))
    assert caught.value.kind == "session_lost"


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "x"]), inner),
    max_leaves=3,
)


@settings(max_examples=250)
@given(st.randoms(use_true_random=True), st.lists(JUNK, max_size=8), st.integers(0, 3))
def test_damaged_frames_give_well_formed_events_or_a_classified_error(random, junk, moves):
    frames = copy.deepcopy(RUN if moves % 2 else [*RUN[:-1], RETRY])
    for value in junk:
        holder, key = random.choice([place for frame in frames for place in places(frame)])
        if value is None:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(value)
    for _ in range(moves):
        frames[random.randrange(len(frames))] = random.choice(frames)
    with suppress(EngineError):
        for event in read(frames):
            if isinstance(event, ModelStep):
                assert dumps(loads(Said, dumps(event.said))) == dumps(event.said)
                assert 0 <= event.usage.cached_tokens <= event.usage.input_tokens
            elif isinstance(event, TurnResult):
                assert event.cost_usd is None or event.cost_usd >= 0
            elif not isinstance(event, SelfCompaction):
                assert loads(type(event), dumps(event)) == event


@given(st.sets(st.integers(5, 13)))
def test_no_call_of_a_reply_that_broke_off_is_passed_on(lost):
    frames = [frame for index, frame in enumerate(RUN[:-3]) if index not in lost | {14}]
    with pytest.raises(EngineError, match="broke off"):
        for event in read(frames):
            assert not isinstance(event, ModelStep | ToolResult | TurnResult)
