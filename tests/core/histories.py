"""A strategy for what a store can hold after any mix of engines, interrupts and crashes."""

from dataclasses import replace
from itertools import count

from hypothesis import strategies as st

from veil.core.messages import Image, Message, Notice, Reasoning, Text, ToolCall, ToolResult, user_message

PIXEL = Image(
    "image/png",
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg==",
)
ODD_IDS = ["functions.Bash:0", "call_" + "x" * 38, "", "0", "toolu_01", "é ✓", "a" * 300]


@st.composite
def histories(draw, providers=("earlier", "other")):
    """Each text, argument and result holds a token of its own, such as `<7>`. It ends with a user message."""
    numbers = count(1)

    def token():
        return f"<{next(numbers)}>"

    def images():
        return (PIXEL,) * draw(st.integers(0, 1))

    def step():
        provider = draw(st.sampled_from(providers))
        calls = [
            ToolCall(id, *draw(st.sampled_from([("bash", {"command": t}), ("read_file", {"path": t})])))
            for id in draw(st.lists(st.sampled_from(ODD_IDS), max_size=3))
            for t in [token()]
        ]
        words = [Reasoning("private")] * draw(st.booleans()) + [Text(token())] * (
            not calls or draw(st.booleans())
        )
        pieces = (
            [(*words, *calls)] if draw(st.booleans()) or not calls else [(*words, calls[0]), *zip(calls[1:])]
        )
        partial = not calls and draw(st.booleans())
        said = [Message("assistant", parts, provider, "m", partial=partial) for parts in pieces]
        answered = [call for call in draw(st.permutations(calls)) if draw(st.integers(0, 4))]
        results = [ToolResult(call.id, token(), draw(st.booleans()), images()) for call in answered]
        notes = [Message("note", (Notice("switch", "for people"),))] * draw(st.booleans())
        return [*said, *notes, *(Message("tool", (result,)) for result in results)], bool(calls)

    messages = []
    for _ in range(draw(st.integers(1, 3))):
        messages.append(user_message(token(), *images()))
        for _ in range(draw(st.integers(0, 3))):
            added, goes_on = step()
            messages += added
            if not goes_on:
                break
    messages.append(user_message(token()))
    return [replace(message, seq=seq) for seq, message in enumerate(messages, 1)]


def tokens_in(messages):
    parts = [part for message in messages if message.role != "note" for part in message.parts]
    texts = [
        next(iter(p.arguments.values())) if isinstance(p, ToolCall) else getattr(p, "text", "") for p in parts
    ]
    return sorted(text.split(">")[0] + ">" for text in texts if text.startswith("<"))


def images_in(messages):
    parts = [part for message in messages for part in message.parts]
    return sum(
        len(part.images) if isinstance(part, ToolResult) else isinstance(part, Image) for part in parts
    )
