import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from veil.cli.chat.ansi import ansi
from veil.cli.chat.markdown import LONGEST_LINE, MarkdownStream, render

DOCUMENT = """

# Title

Some **bold**, `code`, List<T>, [red]x[/red] and [a link](https://example.com/a).


- one that is too long for a single row of forty
  - inner
2. second

> quoted

    __init__

```python
x = "**kept**"
```

| Name | N |
|---|--:|
| a\\|b | 12 |
---
"""
DRAWN = """\
Title

Some bold, code, List<T>, [red]x[/red]
and a link (https://example.com/a).

• one that is too long for a single row
  of forty
  • inner
2. second

│ quoted

    __init__

╭── python
x = "**kept**"
╰──

Name    N
─────────
a|b    12
────────────────────────────────────────"""
COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def streamed(text, size, width=40):
    stream = MarkdownStream(width)
    rows = []
    for start in range(0, len(text), size):
        rows += stream.feed(text[start : start + size])
    return rows + stream.close()


def plain(rows):
    return "\n".join(row.plain.rstrip() for row in rows)


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_document_looks_the_same_however_it_arrives(size, newline):
    assert plain(streamed(DOCUMENT.replace("\n", newline), size)) == DRAWN


def test_the_tail_previews_the_rest_and_changes_nothing():
    stream, rows = MarkdownStream(40), []
    for end in range(5, len(DOCUMENT) + 5, 5):
        rows += stream.feed(DOCUMENT[end - 5 : end])
        assert plain(rows + stream.tail()) == plain(render(DOCUMENT[:end], 40))


def test_a_giant_paragraph_wraps_with_no_seam_and_keeps_its_emphasis():
    rows = streamed("- " + "plain **two words** `a b` " * 500, 9)
    assert plain(rows).split() == ["•", *["plain", "two", "words", "a", "b"] * 500]
    assert all(33 <= len(row.plain.rstrip()) <= 40 and row.plain.startswith("  ") for row in rows[1:-1])


def test_a_string_keeps_its_colour_from_batch_to_batch():
    rows = render('```python\n"""\n' + "if words\n" * 30 + '"""\nif words\n```', 80)
    inside, outside = {ansi(row) for row in rows[2:32]}, ansi(rows[33])
    assert len(inside) == 1 and outside not in inside


@pytest.mark.parametrize(
    ("opening", "chunk"),
    [
        ("", "word "),
        ("", "xxxxx"),
        ("", "\u0301\u0301\u0301"),
        ("", "- item\n"),
        ("```python\n", "x = 1\n"),
        ('```python\n"""', "text\n"),
        ("```\n", "xxxxx"),
        ("| a | b |\n|-|-|\n", "| one hundred and eleven | two hundred and twenty-two, and more |\n"),
    ],
)
def test_the_work_is_linear_and_the_tail_bounded(opening, chunk):
    def calls(chunks):
        stream, count = MarkdownStream(80), 0

        def note(*_):
            nonlocal count
            count += 1

        stream.feed(opening)
        sys.setprofile(note)
        try:
            for _ in range(chunks):
                stream.feed(chunk)
        finally:
            sys.setprofile(None)
        assert sum(len(row) for row in stream.tail()) < 5 * LONGEST_LINE
        return count

    chunks = 120 if "\n" in chunk else 1000
    assert calls(3 * chunks) < 5.5 * calls(chunks)


def test_twenty_thousand_chunks_are_each_drawn_once():
    words = [f"w{number}" for number in range(20_000)]
    stream = MarkdownStream(100)
    rows = [row for word in words for row in stream.feed(word + " ")]
    assert len(stream.tail()) < 15
    assert plain(rows + stream.close()).split() == words


PIECES = [
    *("\x1b]8;;http://a\x1b\\", "\x1b[2J", "\x1b", "[31m", "\x9b", "\x07", "\r", "\x01", "\u202e", "\ud800"),
    *(
        "&#27;",
        "&#x202e;",
        "&#13;",
        "[a](http://b/%1b%07)",
        "<http://b/%1b>",
        "![",
        "](x)",
        "[link=http://c]",
    ),
    *("\n", "\n", "```", "```python\n", "|", "|-|\n", "> ", "- ", "# ", "**", "`", "\t", " ", "漢", "a" * 50),
]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join), st.integers(1, 20), st.integers(1, 60))
def test_nothing_but_colour_reaches_the_terminal(text, size, width):
    for row in streamed(text, size, width):
        assert COLOURS.sub("", ansi(row)).replace("\t", "").isprintable()


def test_no_color_keeps_weights(monkeypatch):
    assert ansi(render("**a** `b`", 80)[0]) == "\x1b[1ma\x1b[0m \x1b[36mb\x1b[0m"
    monkeypatch.setenv("NO_COLOR", "1")
    assert ansi(render("**a** `b`", 80)[0]) == "\x1b[1ma\x1b[0m b"
