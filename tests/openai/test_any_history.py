"""Whatever other engines, interrupts and crashes left in the store, a strict server gets all of it."""

from dataclasses import replace

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from veil.core.engine import Brief
from veil.core.history import Audience, History
from veil.core.messages import Image, Message, Reasoning, Text, ToolCall, ToolResult, user_message
from veil.settings.providers import OpenAIProvider
from veil_engines.openai.chat_completions import ChatEncoder
from veil_engines.openai.repairs import RequestForm
from veil_engines.openai.responses import ResponsesEncoder

PICTURE = Image("image/png", "AAAA")
ids = st.sampled_from(["", "call_0", "functions.Bash:0", "x" * 43, "é 世"])
outcomes = st.sampled_from(["text", "image", "lost"])
steps = st.tuples(st.lists(st.tuples(ids, outcomes), max_size=3), st.sampled_from([None, "text", "image"]))


def stored(plan):
    messages = [user_message("<start>")]
    for number, (planned, steering) in enumerate(plan):
        calls = [ToolCall(id, "bash", {"at": [number, n]}) for n, (id, _) in enumerate(planned)]
        messages.append(Message("assistant", (Reasoning("Hm."), Text(f"<said {number}>"), *calls), "other"))
        for n, (id, outcome) in enumerate(planned):
            if outcome != "lost":
                result = ToolResult(id, f"<result {number}.{n}>", images=(PICTURE,) * (outcome == "image"))
                messages.append(Message("tool", (result,)))
        if steering or not calls:
            messages.append(user_message(f"<user {number}>", *[PICTURE] * (steering == "image")))
    return [replace(message, seq=seq) for seq, message in enumerate(messages, 1)]


@pytest.mark.parametrize("encoder", [ChatEncoder, ResponsesEncoder])
@pytest.mark.parametrize(
    "form", [RequestForm(), RequestForm(quirks=frozenset(["alternate_roles", "plain_ids"]))]
)
def test_any_history_is_accepted_with_nothing_missing(model, encoder, form):
    model.reply = lambda seen: "ok"

    @settings(max_examples=40)
    @given(st.lists(steps, max_size=5))
    def check(plan):
        messages = stored(plan)
        body = encoder(OpenAIProvider(), Brief(system_prompt=""), form).body(
            History(Audience("a")).view(messages)
        )
        response = client.post(f"/v1/{encoder.route}", content=body)
        assert response.status_code == 200, response.text
        seen = model.requests.pop()
        parts = [part for message in messages for part in message.parts]
        results = [part for part in parts if isinstance(part, ToolResult)]
        assert all(part.text in seen for part in parts if isinstance(part, Text | ToolResult))
        assert [call.arguments for call in seen.calls] == [c.arguments for m in messages for c in m.calls]
        assert len(seen.images) == parts.count(PICTURE) + sum(len(result.images) for result in results)

    with httpx2.Client(base_url=model.url) as client:
        check()
