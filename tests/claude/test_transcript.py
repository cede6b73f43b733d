"""Any history reaches the model through the real binary, whole and in a form that a strict API takes."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.claude.support import PIXEL
from veil.core.engine import Brief, Site
from veil.core.messages import Message, Reasoning, Text, ToolCall, ToolResult, user_message
from veil.core.tools import ToolSpec
from veil.settings.providers import ClaudeProvider
from veil.testing import Call, Seen, anthropic_messages
from veil.testing.seen import check_pairs
from veil_engines.claude import transcript
from veil_engines.claude.journal import Journal
from veil_engines.claude.process import start
from veil_engines.claude.toolset import Toolset

SPECS = tuple(ToolSpec(name, "A tool.", {"type": "object"}, "read") for name in ("read_file", "bash"))
TOOLS = Toolset(SPECS, native=True)

WORDS = st.text(max_size=8).map(lambda text: f"[{text}]") | st.sampled_from(["/clear", "@a.txt", "a\u2028b"])
IMAGES = st.lists(st.just(PIXEL), max_size=1)
IDS = st.sampled_from(["functions.Bash:", "functions_Bash_", "call_", "é|", "x" * 70])
CALLS = st.tuples(
    IDS, st.sampled_from(["read_file", "bash", "gone"]), WORDS, WORDS | st.just(""), st.booleans(), IMAGES
)


@st.composite
def histories(draw, min_size=0):
    numbers = itertools.count()
    history = [user_message(draw(WORDS), *draw(IMAGES))]
    for kind in draw(
        st.lists(st.sampled_from(["user", "answer", "calls"]), min_size=min_size, max_size=min_size + 6)
    ):
        if kind == "user":
            history.append(user_message(draw(WORDS), *draw(IMAGES)))
        elif kind == "answer":
            parts = (Reasoning("unsigned"), Text(draw(WORDS)))
            history.append(Message("assistant", parts, partial=draw(st.booleans())))
        else:
            calls, results = [], []
            for stem, name, path, text, failed, images in draw(st.lists(CALLS, min_size=1, max_size=3)):
                calls.append(ToolCall(f"{stem}{next(numbers)}", name, {"path": path}))
                results.append(Message("tool", (ToolResult(calls[-1].id, text, failed, tuple(images)),)))
            history += [Message("assistant", (Text(draw(WORDS | st.just(" "))), *calls)), *results]
    return history if history[-1].role != "assistant" else [*history, user_message(draw(WORDS))]


def assert_whole(history, seen):
    parts = [part for message in history for part in message.parts]
    results = [part for part in parts if isinstance(part, ToolResult)]
    assert not seen.flaws
    assert seen.calls == [Call(part.name, part.arguments) for part in parts if isinstance(part, ToolCall)]
    assert len(seen.images) == parts.count(PIXEL) + sum(len(result.images) for result in results)
    for result, text in zip(results, seen.results, strict=True):
        assert result.text in text
    for role in ("user", "assistant"):
        said = [message.text for message in history if message.role == role and message.text.strip()]
        assert seen.texts(role) == said


@settings(max_examples=60)
@given(histories())
def test_any_history_makes_one_chain_of_entries_with_nothing_missing(history):
    entries = transcript.compose(history, TOOLS, "start")
    assert [entry["parentUuid"] for entry in entries] == ["start", *(entry["uuid"] for entry in entries[:-1])]
    messages = [entry["message"] for entry in entries]
    seen = Seen("claude-cli", {"messages": messages}, {})
    anthropic_messages.read(seen)
    check_pairs(seen)
    assert_whole(history, seen)


@settings(max_examples=3)
@given(histories(min_size=30))
async def test_the_real_binary_sends_it_on_unchanged(model, children, project, history):
    model.reply = lambda seen: "ok"
    provider = ClaudeProvider(**model.provider("claude-cli"))
    brief = Brief(system_prompt="", tools=SPECS, model=provider.model)
    entries = transcript.compose(history, TOOLS, None)
    session_id = "2f0c3f0e-5a53-4f6e-9d0a-6a1f6f3f7a11"
    async with start(
        provider, Site("claude", project, children), brief, TOOLS, Journal(session_id, (), entries)
    ) as process:
        await process.send([])
        while (await process.inbox.take())["type"] != "result":
            pass
    assert_whole(history, model.requests[-1])
