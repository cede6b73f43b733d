"""Text as Markdown code, in backticks that nothing in it can close."""

import re


def fenced(text: str, language: str = "") -> str:
    fence, body = _ticks(text, 3), text.removesuffix("\n")
    return f"{fence}{language}\n{body}\n{fence}"


def code(text: str) -> str:
    """On one line."""
    text = " ".join(text.split())
    ticks, space = _ticks(text, 1), " " * ("`" in text)
    return text and f"{ticks}{space}{text}{space}{ticks}"


def _ticks(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))
