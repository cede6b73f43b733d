"""Markdown as a tree of plain values. The page builds elements from it, and never parses any markup."""

import re
from functools import cache
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments.lexers import get_lexer_by_name
from pygments.token import Token as Kind

MAX_MARKDOWN = 100_000
"""Characters. A longer text is shown as it is."""
_MAX_COLOURED = 10_000
_MAX_DEPTH = 20

Node = str | list[Any]
"""Text, or `[tag, attributes, *children]`."""

_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
# A lexer is a pile of regular expressions that runs on a model's text, so only much-used ones are let in.
_LANGUAGES = frozenset(
    {"bash", "sh", "shell", "c", "cpp", "css", "diff", "go", "java", "javascript", "js", "json"}
    | {"py", "python", "rust", "sql", "toml", "ts", "typescript", "yaml"}
)
_COLOURS = {
    Kind.Comment: "comment",
    Kind.String: "string",
    Kind.Number: "number",
    Kind.Keyword: "keyword",
    Kind.Name.Function: "name",
    Kind.Name.Class: "name",
    Kind.Name.Tag: "name",
    Kind.Generic.Inserted: "inserted",
    Kind.Generic.Deleted: "deleted",
}


@cache
def _parser() -> MarkdownIt:
    """With images off, one reads as "!" and a link."""
    options = {"html": False, "maxNesting": _MAX_DEPTH}
    return MarkdownIt("commonmark", options).enable(["table", "strikethrough"]).disable("image")


def tree(text: str) -> list[Node]:
    tokens = _parser().parse(text) if len(text) <= MAX_MARKDOWN else None
    # At its limit of nesting the parser drops text.
    if tokens is None or any(token.level >= _MAX_DEPTH - 1 for token in tokens):
        return [["pre", {}, text]]
    return _nodes(tokens)


def _nodes(tokens: list[Token]) -> list[Node]:
    top: list[Node] = []
    stack = [top]
    for token in tokens:
        if token.hidden:  # the paragraphs of a tight list
            continue
        if token.nesting < 0:
            stack.pop()
        elif token.nesting == 0:
            stack[-1].extend(_leaves(token))
        elif len(stack) > _MAX_DEPTH:  # maxNesting does not bound emphasis
            stack.append(stack[-1])
        else:
            element = _opened(token)
            stack[-1].append(element)
            stack.append(element)
    return top


def _opened(token: Token) -> list[Any]:
    if token.tag == "a":
        href = str(token.attrs["href"])
        return ["a", {"href": href}] if _LINK.match(href) else ["span", {"title": href}]
    if "start" in token.attrs:
        return [token.tag, {"start": token.attrs["start"]}]
    if "style" in token.attrs:
        return [token.tag, {"class": str(token.attrs["style"]).removeprefix("text-align:")}]
    return [token.tag, {}]


def _leaves(token: Token) -> list[Node]:
    match token.type:
        case "inline":
            return _nodes(token.children or [])
        case "fence" | "code_block":
            language = token.info.strip().partition(" ")[0].lower()
            return [["pre", {}, ["code", {}, *_coloured(token.content, language)]]]
        case "code_inline":
            return [["code", {}, token.content]]
        case "softbreak" | "hardbreak" | "hr":
            return [[token.tag, {}]]
        case _:
            return [token.content] if token.content else []


def _coloured(code: str, language: str) -> list[Node]:
    if language not in _LANGUAGES or len(code) > _MAX_COLOURED:
        return [code]
    nodes: list[Node] = []
    for kind, text in get_lexer_by_name(language, stripnl=False).get_tokens(code):
        colour = next((_COLOURS[family] for family in reversed(kind.split()) if family in _COLOURS), None)
        nodes.append(["span", {"class": colour}, text] if colour else text)
    return nodes
