"""Seeded property tests of the parts that need no process."""

import difflib
import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from veil.core.errors import EngineError
from veil.core.events import QuotaReported, Said, TextDelta, Used
from veil.core.history import Audience, History
from veil.core.messages import Image, Message, Notice, Reasoning, Text, ToolCall, ToolResult
from veil.core.usage import Quota
from veil.testing import Seen, responses
from veil.testing.seen import check_pairs
from veil_engines.codex import failures, items, patches, rpc
from veil_engines.codex.account import CodexAccount
from veil_engines.codex.notifications import NO_TOKENS, NotificationReader
from veil_engines.codex.rollout import Rollout

KEYS = [
    *("delta", "item", "type", "text", "summary", "content", "tokenUsage", "total", "error", "message"),
    *("rateLimits", "primary", "usedPercent", "resetsAt", "codexErrorInfo", "httpStatusCode", "willRetry"),
]
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
junk = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=4,
)


def shaped(**fields):
    """An object of the right shape in which any value may be wrong."""
    return st.fixed_dictionaries({key: value | junk for key, value in fields.items()})


numbers, words = st.integers(), st.text(max_size=8)
totals = shaped(inputTokens=numbers, outputTokens=numbers, cachedInputTokens=numbers)
kinds = st.sampled_from(["agentMessage", "reasoning", "contextCompaction"])
item = shaped(item=shaped(type=kinds, text=words, summary=st.lists(words), content=st.lists(words)))
notifications = st.one_of(
    st.tuples(st.sampled_from(["item/started", "item/completed"]), item),
    st.tuples(st.sampled_from(["item/agentMessage/delta", "item/reasoning/textDelta"]), shaped(delta=words)),
    st.tuples(st.just("thread/tokenUsage/updated"), shaped(tokenUsage=shaped(total=totals))),
    st.tuples(
        st.just("account/rateLimits/updated"),
        shaped(rateLimits=shaped(primary=shaped(usedPercent=numbers, resetsAt=numbers))),
    ),
    st.tuples(st.just("error") | words, junk),
)


def new_reader():
    return NotificationReader("model", NO_TOKENS, lambda usage, model: usage, CodexAccount())


@settings(max_examples=60)
@given(st.lists(notifications, max_size=8))
def test_the_reader_survives_any_notifications(stream):
    reading = new_reader()
    events = [event for method, params in stream for event in reading.read(method, params)]
    events += reading.end_step()
    assert not any(isinstance(event, Said) for event in events)
    for usage in (event.usage for event in events if isinstance(event, Used)):
        assert 0 <= usage.cached_tokens <= usage.input_tokens
        assert usage.output_tokens >= 0
    assert all(isinstance(part.text, str) for said in reading.answer() for part in said.parts)


@given(st.lists(st.tuples(st.lists(st.text(min_size=1), min_size=1), st.booleans(), st.integers(1, 10**6))))
def test_what_is_streamed_is_what_is_stored_and_repeated_totals_cost_nothing(steps):
    reading, events, total = new_reader(), [], 0
    for deltas, streamed, tokens in steps:
        total += tokens
        usage = {"tokenUsage": {"total": {"inputTokens": total, "outputTokens": 0, "cachedInputTokens": 0}}}
        for delta in deltas * streamed:
            events += reading.read("item/agentMessage/delta", {"delta": delta})
        events += reading.read("item/completed", {"item": {"type": "agentMessage", "text": "".join(deltas)}})
        events += reading.read("thread/tokenUsage/updated", usage)
        events += reading.read("thread/tokenUsage/updated", usage) + reading.end_step()
    stored = "\n\n".join(part.text for said in reading.answer() for part in said.parts)
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == stored
    assert [event.usage.input_tokens for event in events if isinstance(event, Used)] == [s[2] for s in steps]


@given(st.binary(max_size=20), shaped(message=words, codexErrorInfo=words), junk)
def test_lines_errors_and_logs_of_any_shape_are_no_bug(tmp_path, line, error, payload):
    try:
        assert isinstance(rpc.decode(b"{" + line), dict)
    except EngineError as failure:
        assert failure.kind == "crashed"
    assert isinstance(failures.outcome(error, None), EngineError)
    rollout = Rollout(tmp_path / "log", {})
    entry = json.dumps({"type": "response_item", "payload": payload}).encode()
    with (tmp_path / "log").open("ab") as log:
        log.write(b'{"type":"response_item"' + line + b"\n" + entry + b"\n")
    assert (rollout.answered(), rollout.take_summary()) == ([], None)


@pytest.mark.parametrize(
    ("message", "resets_at", "expected"),
    [
        ("Try again at Jan 2nd, 2031 3:04 PM.", None, time.mktime((2031, 1, 2, 15, 5, 0, 0, 0, -1))),
        ("Try again at Jan 2nd, 2031 3:04 PM.", 1_900_000_000, 1_900_000_000),
        ("Try again at Feb 31st, 2031 3:04 PM.", None, None),
        ("Try again later.", None, None),
    ],
)
def test_a_usage_limit_has_its_reset_time(message, resets_at, expected):
    error = failures.outcome({"message": message, "codexErrorInfo": "usageLimitExceeded"}, resets_at)
    assert (error.kind, error.retry_at) == ("quota", expected)


def test_a_nearly_spent_limit_is_mentioned_once():
    def report(used):
        window = {"usedPercent": used, "resetsAt": 1_900_000_000}
        return [event for event in account.report({"secondary": window}) if isinstance(event, Notice)]

    account = CodexAccount()
    assert [[notice.kind for notice in report(used)] for used in (50, 95, 100)] == [[], ["rate_limit"], []]
    assert account.resets_at == 1_900_000_000


lines = st.lists(
    st.sampled_from(["a\n", "b\r\n", "\n", "@@ -1 +1 @@\n", "-x\n", "\\ y\n", "\f\n"]), max_size=9
)


@given(lines, lines)
def test_a_moved_file_is_stored_with_the_content_that_it_gets(tmp_path, before, after):
    (tmp_path / "old").write_bytes("".join(before).encode())
    diff = "".join(list(difflib.unified_diff(before, after, n=1))[2:]) + "\n\nMoved to: new"
    file = {"path": str(tmp_path / "old"), "kind": {"type": "update", "move_path": "new"}, "diff": diff}
    written, deleted = patches.changes("call", [file])
    assert written.call.arguments == {"path": "new", "content": "".join(after)}
    assert deleted.call.arguments == {"path": str(tmp_path / "old")}


texts = st.text(min_size=1, max_size=6).filter(str.strip)
images = st.builds(Image, st.just("image/png"), st.sampled_from(["AAAA", "BBBB"]))
ids = st.sampled_from(["functions.Bash:0", "functions_Bash_0", "x" * 90, "x" * 91, "", "call_1"]) | texts
names = st.sampled_from(["bash", "mcp__docs__find", "a.b"])
calls = st.builds(ToolCall, ids, names, st.dictionaries(texts, texts, max_size=2))


@st.composite
def histories(draw):
    """Parallel calls, images, odd ids, and calls that an interrupt left unanswered."""
    messages = [Message("user", (Text(draw(texts)), *draw(st.lists(images, max_size=2))))]
    for _ in range(draw(st.integers(0, 4))):
        made = draw(st.lists(calls, max_size=3))
        messages.append(Message("assistant", (Reasoning("hm"), Text(draw(texts)), *made), provider="other"))
        for call in draw(st.permutations(made))[: draw(st.integers(0, 3))]:
            result = ToolResult(call.id, draw(texts), images=tuple(draw(st.lists(images, max_size=1))))
            messages.append(Message("tool", (result,)))
        if not made or draw(st.booleans()):
            messages.append(Message("user", (Text(draw(texts)),)))
    return messages


@settings(max_examples=60)
@given(histories())
def test_any_history_becomes_items_that_a_strict_model_accepts_with_nothing_missing(stored):
    view = History(Audience("codex")).view(stored)
    seen = Seen("codex-cli", json.loads(json.dumps({"input": items.to_items(view)})), {})
    responses.read(seen)
    check_pairs(seen)
    assert seen.flaws == []
    parts = [(message.role, part) for message in stored for part in message.parts]
    for role in ("user", "assistant"):
        assert seen.texts(role) == [p.text for whose, p in parts if whose == role and isinstance(p, Text)]
    assert [call.arguments for call in seen.calls] == [
        p.arguments for _, p in parts if isinstance(p, ToolCall)
    ]
    results = [part for _, part in parts if isinstance(part, ToolResult)]
    assert {result.text for result in results} <= set(seen.results)
    assert len(seen.images) == sum(isinstance(p, Image) for _, p in parts) + sum(
        len(r.images) for r in results
    )


def test_a_gateways_own_words_for_an_overflow_are_understood():
    body = json.dumps({"error": {"message": "This is over the maximum allowed input length of 32768 tokens"}})
    error = failures.outcome({"message": body, "codexErrorInfo": "other"}, None)
    assert (error.kind, error.context_window) == ("overflow", 32_768)


def test_a_plans_windows_are_reported_under_their_names():
    windows = {
        "primary": {"usedPercent": 42, "windowDurationMins": 300, "resetsAt": 2_000_000_000},
        "secondary": {"usedPercent": 7.5, "windowDurationMins": 10_080, "resetsAt": None},
    }
    events = new_reader().read("account/rateLimits/updated", {"rateLimits": {"limitId": "codex", **windows}})
    assert events == [QuotaReported((Quota("five_hour", 42, 2_000_000_000), Quota("seven_day", 7.5, None)))]
