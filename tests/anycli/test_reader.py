"""The event reader, on known shapes and on anything at all."""

import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from veil.core.errors import EngineError
from veil.core.events import TextDelta
from veil.core.messages import Reasoning, Text
from veil.settings.cli_provider import CliProvider
from veil_engines.cli.preset import Callbacks
from veil_engines.cli.reader import MAX_OUTPUT, Reader


def reader_of(output="jsonl", callbacks=None, **fields):
    return Reader(CliProvider(command="x", output=output, **fields), callbacks or Callbacks())


def read(*pieces, status=0, stderr="", resumed=False, **fields):
    reader = reader_of(**fields)
    for piece in pieces:
        reader.feed(piece if isinstance(piece, str) else json.dumps(piece))
    reader.close()
    reader.verdict(status, stderr, resumed=resumed)
    return reader.parts(final=True)


BLOCKS = [{"type": "thinking", "text": "no"}, {"type": "text", "text": "H"}, {"type": "text", "text": "i"}]


@pytest.mark.parametrize(
    ("pieces", "fields"),
    [
        (["Loading [1/2]\n[warn] old\n", '{\n "response": "Hi"\n}\nBye.'], {"output": "json"}),
        ([[{"type": "system", "text": "boot"}, {"result": "Hi"}]], {"output": "json"}),
        ([{"a": None, "b": [{"c": "Hi"}], "d": "no"}], {"text_fields": ["a", "b.-1.c", "d"]}),
        (["banner", '\ufeff{"delta": "H"}\r', {"delta": "i"}, {"result": "Hi"}], {}),
        ([{"role": "user", "content": "no"}, {"message": {"content": BLOCKS}}, {"result": "Hi"}], {}),
        ([{"t": 1, "x": "no"}, {"t": 2, "x": "Hi", "ok": True}], {"text_fields": ["x if t=2 and ok=true"]}),
        ([{"type": "error", "message": "retrying"}, {"text": "Hi", "error": None}], {}),
        ([" H", "i\n"], {"output": "text"}),
    ],
)
def test_shapes(pieces, fields):
    assert read(*pieces, **fields) == (Text("Hi"),)


def test_pieces_and_messages():
    assert read({"text": "ha"}, {"text": "ha"}) == (Text("haha"),)
    assert read({"text": "Wait."}, {"text": "Hi"}, text_events="messages") == (Reasoning("Wait."), Text("Hi"))
    talk = "You have hit your usage limit."
    assert read(talk, output="text", error_patterns={"quota": "usage limit"}) == (Text(talk),)


@pytest.mark.parametrize(
    ("pieces", "more", "kind", "words"),
    [
        ([{"error": {"message": "Slow.", "code": 429}}], {}, "rate_limit", "Slow."),
        ([{"error": {"code": "insufficient_quota", "status": 429}}], {}, "quota", "insufficient_quota"),
        ([{"error": {"status": 503}}], {"status": 1}, "transient", "503"),
        ([{"error": "No.", "code": "E7"}], {"error_codes": {"E7": "auth"}}, "auth", "No."),
        ([{"subtype": "success", "is_error": True, "result": "Odd."}], {}, "rejected", "Odd."),
        ([{"text": "Half"}, {"error": "No."}], {"status": 41, "exit_codes": {41: "auth"}}, "auth", "No."),
        ([], {"status": 1, "stderr": "Usage LIMIT", "error_patterns": {"quota": "limit"}}, "quota", "LIMIT"),
        ([{"text": "Half"}], {"status": 2, "stderr": "Boom."}, "crashed", "status 2. Boom."),
        ([], {"status": -9, "resumed": True}, "crashed", "signal 9"),
        ([{"text": "Half"}], {"status": 1, "resumed": True}, "crashed", "status 1"),
        ([{"is_error": True, "text": "Hi"}], {}, "rejected", "no reason"),
        ([], {"status": 1, "resumed": True}, "session_lost", "status 1"),
        ([], {"status": 1, "resumed": True, "exit_codes": {4: "session_lost"}}, "crashed", "status 1"),
        ([{"reply": "Hi"}], {"output": "json"}, "crashed", "text_fields"),
        (['{"result": "Hal'], {"output": "json"}, "crashed", "no answer"),
        (["[" * 100_000], {}, "crashed", "no answer"),
        (['{"a":' * 100_000], {"output": "json"}, "crashed", "no answer"),
        (["x" * (MAX_OUTPUT // 8)] * 9, {"output": "text"}, "crashed", "32 MiB"),
        ([{}], {"callbacks": Callbacks(parse_event=lambda event: event["x"])}, "unsupported", "KeyError"),
    ],
)
def test_failures(pieces, more, kind, words):
    with pytest.raises(EngineError) as error:
        read(*pieces, **more)
    assert (error.value.kind, words in str(error.value)) == (kind, True)


def test_a_stated_wait_and_an_id_that_is_an_option():
    with pytest.raises(EngineError) as error:
        read({"error": {"code": 429, "retry_after": 900}})
    assert error.value.retry_at > time.time() + 600
    reader = reader_of()
    reader.feed('{"session_id": "--yolo"}')
    assert reader.session_id is None


KEYS = st.sampled_from(
    [
        *("result", "text", "content", "delta", "message", "type", "role", "choices", "session_id"),
        *("error", "is_error", "code", "status", "retry_after"),
        *("usage", "input_tokens", "output_tokens", "cost_usd"),
    ]
)
WORDS = st.text(st.characters(), max_size=6) | st.sampled_from(["error", "text", "429", "\0", "\ud800"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=6,
)
LINES = (
    st.dictionaries(KEYS, VALUES, max_size=4).map(json.dumps) | VALUES.map(json.dumps) | st.text(max_size=9)
)


@settings(max_examples=200)
@given(
    st.sampled_from(["text", "json", "jsonl"]), st.lists(LINES, max_size=5), st.sampled_from([0, 0, 1, -9])
)
def test_any_output_ends_in_an_answer_or_a_classified_error(output, lines, status):
    reader = reader_of(output)
    deltas = [delta for line in lines for delta in reader.feed(line + "\n")] + reader.close()
    try:
        assert (reader.verdict(status, "", resumed=False), status) == ("done", 0)
    except EngineError as error:
        assert str(error).encode()
    answer = "".join(part.text for part in reader.parts(final=True))
    assert answer == "".join(delta.text for delta in deltas if isinstance(delta, TextDelta)).strip()
    assert b"\0" not in answer.encode()
    assert 0 <= reader.usage.input_tokens < 2**31
    assert 0 <= (reader.usage.cost_usd or 0) < 2**31


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1), st.integers(1, 9))
def test_an_answer_survives_any_split(text, size):
    def split(whole):
        return [whole[start : start + size] for start in range(0, len(whole), size)]

    expected = (Text(text.strip()),) if text.strip() else ()
    assert read(*split(json.dumps({"result": text}, indent=1)), output="json") == expected
    assert read(*({"delta": piece} for piece in split(text)), {"result": text}) == expected
