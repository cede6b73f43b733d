"""Whether the chat draws a long answer in time linear in its length."""

import re
from collections.abc import Iterator
from functools import partial

from benchmarks import clients, model, terminal
from benchmarks.figures import LINEAR, Row, Setup, medians
from benchmarks.model import Script
from benchmarks.room import Invalid, cpu_seconds, open_room

_SHAPES = {
    "mixed Markdown": (
        "",
        "{0}\n\n## {1}\n\n{2} **{3}** `{4}`\n\n- {5} {6}\n\n```python\n{7} = {8}\n```\n\n{9} ",
    ),
    "one paragraph": ("", "{0} {1} **{2}** {3} {4} `{5}` {6} {7} {8} {9}. "),
    "one code block": ("```python\n", "{0} = {1}({2}, {3})  # {4}\n{5} = [{6}, {7}, '{8}', {9}]\n"),
}
"""How the answer opens, and the pattern of each ten chunks. A chunk holds one numbered word."""
_END = "finis"


def draw(setup: Setup) -> Iterator[Row]:
    """The CPU that `veil chat` takes per chunk, in an answer of 20,000 chunks against one of 2,000."""
    for shape in _SHAPES:
        short, long = medians(
            {str(n): partial(per_chunk, shape, n) for n in (2000, 20_000)}, setup.rounds
        ).values()
        yield Row(f"Drawing 20,000 chunks, {shape}", "µs each", long, "2,000", short, LINEAR)


def per_chunk(shape: str, chunks: int) -> float:
    """Microseconds, in a chat that has drawn a short answer of this shape before."""
    with open_room() as room, model.serving(Script(0, answer=_answer(shape, 20))) as script:
        clients.configure_veil(room, script.url)
        with terminal.open_chat(room) as chat:
            chat.read_until(terminal.PROMPT)
            chat.type("Warm up.\r")
            chat.read_until(_END)
            chat.settle()
            script.answer, began = _answer(shape, chunks), cpu_seconds(chat.pid)
            chat.type("Go.\r")
            drawn = chat.read_until(_END) + chat.settle()
            spent = cpu_seconds(chat.pid) - began
    if missing := chunks - len(set(re.findall(r"w\d{5}", drawn))):
        raise Invalid(f"The chat left {missing} of {chunks} words undrawn.")
    return spent * 1e6 / chunks


def _answer(shape: str, chunks: int) -> list[str]:
    opening, pattern = _SHAPES[shape]
    words = [f"w{number:05}" for number in range(chunks)]
    text = opening + "".join(pattern.format(*words[at : at + 10]) for at in range(0, chunks, 10))
    return re.split(r"(?=w\d{5})", f"{text}\n{_END}")
