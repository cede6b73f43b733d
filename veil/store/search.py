"""Searching messages for parts of words, in any script, the same on every database.

Each message has a folded copy of its text, in which a search looks for substrings. A trigram index only says
where to look. Spaces in the copy make three characters of even the shortest word.
"""

import json
import re
import unicodedata
from collections.abc import Sequence

from sqlalchemy import Connection, Select, column, select, table

from veil.core.encoding import parse
from veil.core.errors import UsageError
from veil.core.messages import Image, Message, Reasoning, ToolCall
from veil.core.sessions import Match
from veil.store.sql import storable
from veil.store.tables import messages, sessions

SEARCHED = 100_000
"""The characters of a message that a search covers."""
MAX_QUERY = 1000

# Thai to Tibetan, Myanmar, Khmer, kana, Han and Hangul. Each of their characters counts as a word.
_UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3"
    "\U00020000-\U0003ffff"
)
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+|[{_UNSPACED}]")
_ACCENTS = re.compile("[\u0300-\u036f]")
_ASCII_BREAKS = {code: " " for code in range(128) if not chr(code).isalnum()}


def folded(text: str) -> str:
    """Its words without case, accents and punctuation, with a space on both sides of each."""
    if text.isascii():  # the same, several times faster
        words = text.lower().translate(_ASCII_BREAKS).split()
    else:
        plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
        words = _WORD.findall(unicodedata.normalize("NFC", plain))
    return " ".join(["", *words, ""])


def text_of(message: Message) -> str:
    """What a search covers."""
    texts = (
        " ".join(map(str, part.arguments.values())) if isinstance(part, ToolCall) else part.text
        for part in message.parts
        if not isinstance(part, Image | Reasoning)
    )
    return "\n".join(texts)[:SEARCHED]


def search(connection: Connection, text: str, limit: int) -> list[Match]:
    """Sessions with a message that has all these words, newest first. No character is an operator."""
    if len(text) > MAX_QUERY:
        raise UsageError(f"Search for at most {MAX_QUERY:,} characters.")
    needles = {word: _needle(part) for word in text.split() if (part := folded(word).strip())}
    if not needles:
        return []
    newest: dict[str, int] = {}
    query = _matching(connection, list(needles.values()))
    with connection.execute(query, execution_options={"yield_per": 200}) as rows:
        for id, session_id in rows:
            newest.setdefault(session_id, id)
            if len(newest) >= limit:
                break
    columns = sessions.c.session_id, sessions.c.title, messages.c.seq, messages.c.body, sessions.c.updated_at
    found = select(*columns).join_from(messages, sessions).where(messages.c.id.in_(newest.values()))
    return [
        Match(row.session_id, row.title, row.seq, _excerpt(row.body, next(iter(needles))), row.updated_at)
        for row in connection.execute(found.order_by(messages.c.id.desc()))
    ]


def _needle(part: str) -> str:
    """Two letters must start a word, and one must be a word."""
    return {1: f" {part} ", 2: f" {part}"}.get(len(part), part)


def _matching(connection: Connection, needles: Sequence[str]) -> Select[int, str]:
    query = select(messages.c.id, messages.c.session_id).filter_by(discarded=False)
    query = query.where(*(messages.c.words.like(f"%{needle}%") for needle in needles))  # they hold no % or _
    if connection.dialect.name != "sqlite":
        return query.order_by(messages.c.id.desc())
    index = table("message_search", column("rowid"), column("message_search"))
    trigrams = {f'"{needle[start : start + 3]}"' for needle in needles for start in range(len(needle) - 2)}
    joined = query.join_from(index, messages, messages.c.id == index.c.rowid)
    indexed = index.c.message_search.match(" ".join(sorted(trigrams)))
    return joined.where(indexed).order_by(index.c.rowid.desc())


def _excerpt(body: str, word: str) -> str:
    text = storable(text_of(parse(Message, json.loads(body))))
    start = max(0, text.lower().find(word.lower()) - 40)
    return "…" * (start > 0) + " ".join(text[start : start + 160].split())
