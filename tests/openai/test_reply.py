"""The stream assembler, on the shapes that servers send and on anything else."""

import json
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from veil.core.errors import EngineError
from veil.core.events import TextDelta
from veil.core.messages import Reasoning, Text, ToolCall
from veil.core.tools import ToolSpec
from veil.core.usage import Usage
from veil.testing import chunk
from veil_engines.openai.chat_completions import ChatReply
from veil_engines.openai.tool_calls import is_call_in_text


def assemble(*chunks, finish="stop"):
    reply = ChatReply()
    for each in (*chunks, chunk(finish=finish)):
        reply.add(json.dumps(each))
    return reply


def fragment(name=None, arguments=None, **more):
    function = {
        key: value for key, value in {"name": name, "arguments": arguments}.items() if value is not None
    }
    return chunk({"tool_calls": [{"function": function, **more}]})


def calls(reply):
    return [(part.name, part.arguments) for part in reply.said().parts if isinstance(part, ToolCall)]


SHAPES = {
    "ids and no index": [
        fragment("a", '{"n":1}', id="x"),
        fragment("b", '{"n"', id="y"),
        fragment(None, ":2}"),
    ],
    "one index and no ids": [fragment("a", '{"n":1}', index=0), fragment("b", '{"n":2}', index=0)],
    "one id for all": [fragment("a", '{"n":1}', id="x", index=0), fragment("b", '{"n":2}', id="x", index=1)],
    "interleaved": [
        fragment("a", '{"n"', id="x", index=0),
        fragment("b", '{"n"', id="y", index=1),
        fragment(None, ":1}", index=0),
        fragment(None, ":2}", index=1),
    ],
    "a new id on each fragment": [
        fragment("a", '{"n"', id="x", index=0),
        fragment(None, ":1}", id="x2", index=0),
        fragment("b", '{"n":2}', id="y", index=1),
    ],
    "an index only on later fragments": [
        fragment("a", "", id="x"),
        fragment(None, '{"n":1}', index=0),
        fragment("b", "", id="y"),
        fragment(None, '{"n":2}', index=1),
    ],
    "arguments as objects": [fragment("a", {"n": 1}, index=0), fragment("b", {"n": 2}, index=1)],
    "an empty fragment at the end": [fragment("a", '{"n":1}'), fragment("b", '{"n":2}'), fragment(index=2)],
}


@pytest.mark.parametrize("chunks", SHAPES.values(), ids=SHAPES)
def test_calls_are_told_apart(chunks):
    reply = assemble(*chunks)
    assert calls(reply) == [("a", {"n": 1}), ("b", {"n": 2})]
    assert len({call.id for call in reply.said().parts}) == 2


def test_a_name_may_come_in_pieces():
    reply = assemble(fragment("read_", id="x", index=0), fragment("file", "{}", index=0))
    assert calls(reply) == [("read_file", {})]


def test_equal_calls_without_ids_get_fresh_ones():
    ids = {call.id for call in assemble(*[fragment("a", "{}", index=0)] * 3).said().parts}
    assert len(ids) == 3
    assert all(re.fullmatch("[a-z0-9]{9}", id) for id in ids)


@pytest.mark.parametrize(
    "text",
    ['{"path": "a.t', "[1]", '"{}"', '{"n": NaN}', '{"n": 1e999}', '{"n":' + "[" * 100_000],
    ids=range(6),
)
def test_arguments_that_are_no_json_object_are_malformed(text):
    assert assemble(fragment("a", text, id="x")).said().parts == (ToolCall("x", "a", {}, malformed=text),)


def test_no_arguments_are_an_empty_object_unless_the_reply_was_cut_off():
    assert assemble(fragment("a", "", id="x")).said().parts == (ToolCall("x", "a", {}),)
    assert assemble(fragment("a", "", id="x"), finish="length").said().parts[0].malformed


def test_a_refusal_runs_no_call():
    filtered = assemble(fragment("a", "{}"), finish="content_filter")
    refused = assemble(chunk({"refusal": "No."}))
    assert (filtered.stop, filtered.said().parts) == ("refusal", ())
    assert (refused.stop, refused.said().parts) == ("refusal", (Text("No."),))


def test_a_character_escaped_across_two_chunks_is_whole():
    assert assemble(chunk({"content": "\ud83c"}), chunk({"content": "\udf0d"})).said().parts == (Text("🌍"),)


@given(st.randoms())
def test_think_tags_are_reasoning_however_they_are_split(random):
    for content, parts in {
        "<think>2 < 3 </thin>.</think>\n\n4": (Reasoning("2 < 3 </thin>."), Text("4")),
        "\n<think>Cut off </th": (Reasoning("Cut off </th"),),
        "<think></think>Use <think> tags.": (Text("Use <think> tags."),),
        "<thing>": (Text("<thing>"),),
        "<thi": (Text("<thi"),),
    }.items():
        assert assemble(*(chunk({"content": piece}) for piece in cut(content, random))).said().parts == parts


@pytest.mark.parametrize(
    ("schema", "decoded"),
    [
        ({"type": "array"}, True),
        ({"anyOf": [{"$ref": "#/$defs/list"}, {"type": "null"}]}, True),
        ({"type": ["array", "string"]}, False),
        ({"type": "object"}, False),
        ({}, False),
    ],
)
def test_an_argument_in_a_string_is_decoded_where_the_schema_leaves_no_doubt(schema, decoded):
    parameters = {"properties": {"list": schema}, "$defs": {"list": {"type": "array"}}}
    (call,) = assemble(fragment("a", {"list": "[1]"})).said([ToolSpec("a", "", parameters, "read")]).parts
    assert call.arguments == {"list": [1] if decoded else "[1]"}


@pytest.mark.parametrize(
    ("text", "is_call"),
    [
        ('{"name": "bash", "arguments": {}}', True),
        ('```json\n{\n  "type": "function", "function": {"name": "bash"}}\n```', True),
        ('<tool_call>[{"name": "bash"', True),
        ("<tool_call>\n<function=bash>", True),
        ('{"name": "Ada"}', False),
        ('A call looks like {"name": "bash"}', False),
    ],
)
def test_a_call_that_the_server_left_as_text(text, is_call):
    said = assemble(chunk({"content": text})).said()
    assert is_call_in_text(said, [ToolSpec("bash", "", {}, "read")]) == is_call


def test_content_as_a_list_of_parts():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    reply = assemble(chunk({"content": [thinking, {"type": "text", "text": "Yes."}]}))
    assert reply.said().parts == (Reasoning("Hm."), Text("Yes."))


def test_reasoning_details_are_joined_block_by_block():
    text, sealed = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted", "data": "x"}
    fragments = [text | {"text": "a"}, text | {"text": "b"}, text | {"signature": "s"}, text | {"text": "c"}]
    chunks = [chunk({"reasoning": each.get("text"), "reasoning_details": [each]}) for each in fragments]
    said = assemble(*chunks, chunk({"reasoning_details": [sealed, sealed]})).said()
    blocks = [text | {"text": "ab", "signature": "s"}, text | {"text": "c"}, sealed, sealed]
    assert said.parts == (Reasoning("abc"),)
    assert said.opaque == {"message": {"reasoning": "abc", "reasoning_details": blocks}}


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"prompt_tokens_details": {"cached_tokens": 4}, "cost": 0}, Usage(10, 2, 4, 0)),
        ({"prompt_tokens_details": None, "prompt_cache_hit_tokens": 6}, Usage(10, 2, 6)),
        ({"cached_tokens": 6}, Usage(10, 2, 6)),
        ({"prompt_tokens_details": {"cache_write_tokens": 7}}, Usage(10, 2, cache_write_tokens=7)),
        (
            {"cache_read_input_tokens": 4, "cache_creation_input_tokens": 5},
            Usage(10, 2, 4, cache_write_tokens=5),
        ),
        ({"total_tokens": 20}, Usage(10, 10)),
        ({"cost": {"total_cost": 0.5}}, Usage(10, 2, 0, 0.5)),
        ({"cost": 1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, Usage(10, 2, 0, 3)),
        ({"cost": -1, "completion_tokens": "many"}, Usage(10, 0)),
    ],
)
def test_usage_is_read_once(more, expected):
    usage = chunk(choices=[], usage={"prompt_tokens": 10, "completion_tokens": 2} | more)
    assert assemble(usage, usage).usage == expected


values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)
wanted_calls = st.lists(
    st.tuples(st.sampled_from(["read", "bash"]), st.dictionaries(st.text(max_size=3), values, max_size=3)),
    max_size=4,
)


def cut(text, random):
    edges = sorted({0, len(text), *(random.randint(0, len(text)) for _ in range(4))})
    return [text[start:end] for start, end in pairwise(edges)]


@settings(max_examples=200)
@given(
    text=st.text(),
    wanted=wanted_calls,
    indexes=st.sampled_from(["counted", "zero", "none"]),
    ids=st.sampled_from(["first", "every", "none"]),
    repeat_name=st.booleans(),
    random=st.randoms(),
)
def test_a_reply_survives_any_split_in_any_dialect(text, wanted, indexes, ids, repeat_name, random):
    chunks = [chunk({"content": piece}) for piece in cut(text, random)]
    for number, (name, arguments) in enumerate(wanted):
        for position, piece in enumerate(cut(json.dumps(arguments), random)):
            more = {"counted": {"index": number}, "zero": {"index": 0}, "none": {}}[indexes]
            if ids == "every" or (ids == "first" and not position):
                more["id"] = f"id{number}"
            chunks.append(fragment(name if repeat_name or not position else None, piece, **more))
    chunks.insert(random.randint(0, len(chunks)), chunk(choices=[]))
    reply = ChatReply()
    deltas = [delta for each in chunks for delta in reply.add(json.dumps(each))]
    assert "".join(delta.text for delta in deltas if isinstance(delta, TextDelta)) == text
    assert [part.text for part in reply.said().parts if isinstance(part, Text)] == ([text] if text else [])
    assert calls(reply) == wanted


FULL = chunk(
    {
        "content": "a",
        "reasoning_content": "b",
        "reasoning_details": [{"type": "reasoning.text", "text": "b", "index": 0, "signature": None}],
        "extra_content": {},
        "refusal": None,
        "tool_calls": [
            {"index": 0, "id": "x", "extra_content": {}, "function": {"name": "a", "arguments": "{}"}}
        ],
    },
    model="m",
    error=None,
    usage={
        "prompt_tokens": 1,
        "completion_tokens": 1,
        "prompt_tokens_details": {"cached_tokens": 1},
        "cost": 1,
    },
)


def damaged(value, junk, random):
    """The value with one node, at any depth, replaced."""
    if not isinstance(value, dict | list) or not value or random.random() < 0.1:
        return junk
    copy, key = value.copy(), random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if "choices" in value and random.random() < 0.7:
        key = "choices"
    copy[key] = damaged(value[key], junk, random)
    return copy


@settings(max_examples=300)
@given(
    st.lists(values | st.floats() | st.just("\ud800"), min_size=1, max_size=3),
    st.randoms(use_true_random=True),
)
def test_a_damaged_stream_gives_a_storable_reply_or_a_classified_failure(junk, random):
    reply = ChatReply()
    for each in junk * 4:
        try:
            reply.add(json.dumps(damaged(FULL, each, random)))
        except EngineError as error:
            assert str(error).encode()
    said = reply.said()
    for part in said.parts:
        fields = [part.id, part.name, part.arguments] if isinstance(part, ToolCall) else part.text
        assert json.dumps(fields, allow_nan=False, ensure_ascii=False).encode()
    assert json.dumps([said.opaque, reply.usage.cost_usd], allow_nan=False)


@pytest.mark.parametrize("data", ["{", "7", "[" * 100_000, '{"choices": 1}'], ids=range(4))
def test_an_event_that_is_no_chunk_is_a_passing_failure(data):
    with pytest.raises(EngineError, match="malformed") as caught:
        ChatReply().add(data)
    assert caught.value.kind == "transient"
