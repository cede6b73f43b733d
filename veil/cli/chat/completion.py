"""What Tab offers: slash commands, their arguments, and @files."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from veil.cli.chat.mentions import Files, spell
from veil.core.wording import one_line

_MOST = 100
_MENTION = re.compile(r'(?<![^\s(])@(?:"([^"]*)|([^\s"]*))$')


def is_shell(line: str) -> bool:
    """Whether it is a `!command`. Markdown's images start in the same way."""
    return re.match(r"!(?![\[!])\s*\S", line) is not None


def can_complete(document: Document) -> bool:
    """Whether the cursor is in a command or an @path."""
    typed = document.text_before_cursor
    return (typed.startswith("/") and "\n" not in typed) or _mention(document) is not None


def _mention(document: Document) -> re.Match[str] | None:
    return _MENTION.search(document.current_line_before_cursor[-1000:])


class Completions(Completer):
    def __init__(self, cwd: Path) -> None:
        self.files = Files(cwd)
        self.following: Callable[[list[str]], Mapping[str, str]] = lambda words: {}
        """The words that can follow these at the start of a command, each with its meaning."""

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        if mention := _mention(document):
            for path in self.files.matching(mention[1] or mention[2] or "")[:_MOST]:
                yield Completion(spell(path), -len(mention[0]), display=path)
        elif can_complete(document):
            *before, start = re.split(" +", typed)
            for word, meaning in self.following(before).items():
                if word.startswith(start) and word.isprintable():
                    yield Completion(word, -len(start), display_meta=one_line(meaning, 70))
