"""Turns a CLI's output into deltas, an answer and a verdict. It starts nothing and waits for nothing."""

import json
import re
import time
from typing import Any

from veil.core.engine import Stop
from veil.core.errors import EngineError, ErrorKind
from veil.core.events import ReasoningDelta, TextDelta
from veil.core.messages import JsonObject, Reasoning, Text
from veil.core.usage import Usage
from veil.settings.cli_provider import CliProvider
from veil_engines.cli import fields
from veil_engines.cli.preset import Callbacks, Reading, blame
from veil_engines.statuses import classify

MAX_OUTPUT = 32 << 20
"""Characters of answer and reasoning in one run, and of a whole `json` output."""

Delta = TextDelta | ReasoningDelta

_NOT_THE_MODEL = (
    *("user", "system", "tool", "tool_result", "tool_use", "tool_call", "reasoning", "thinking"),
    *("log", "debug", "info", "warning", "status", "progress"),
)
_USABLE_ID = re.compile(r"(?!-)[!-~]{1,500}")
_DOCUMENT = re.compile(r'^[ \t]*(?:\{\s*["}]|\[\s*\{)', re.MULTILINE)
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_SHOWN = 2000


class _Unexplained(EngineError):
    """An error that the CLI stated with no code that Veil knows. Its exit status or words may say more."""


class Reader:
    """For one run. Any output at all ends in a `Stop` or an `EngineError`."""

    def __init__(self, settings: CliProvider, callbacks: Callbacks) -> None:
        self.session_id: str | None = None
        self.usage = Usage()
        self._settings, self._parse = settings, callbacks.parse_event
        self._messages: list[list[str]] = []
        self._reasoning: list[str] = []
        self._document: list[str] = []
        self._source = ""
        """The selector that found the latest text."""
        self._size = 0
        self._understood = settings.output == "text"
        self._noise = ""
        """The end of the output that was no answer."""
        self._error: EngineError | None = None
        self._stop: Stop | None = None

    def feed(self, text: str) -> list[Delta]:
        """Takes any piece of the output, but whole lines for `jsonl`."""
        match self._settings.output:
            case "text":
                self._noise = (self._noise + text)[-_SHOWN:]
                return self._take(Reading(text=text), "")
            case "json":
                self._count(text)
                self._document.append(text)
                return []
            case "jsonl":
                try:
                    event = json.loads(text.removeprefix("\ufeff"), strict=False)
                except (ValueError, RecursionError):
                    self._noise = f"{self._noise}\n{text}"[-_SHOWN:]
                    return []
                return self._event(event)

    def close(self) -> list[Delta]:
        """The output has ended. Lines around a `json` document, such as a banner, are passed over."""
        text, self._document, self._size = "".join(self._document), [], 0
        deltas: list[Delta] = []
        decoder, position = json.JSONDecoder(strict=False), 0
        while start := _DOCUMENT.search(text, position):
            try:
                document, position = decoder.raw_decode(text, start.end() - len(start[0].lstrip()))
            except (ValueError, RecursionError):
                break
            for event in document if isinstance(document, list) else [document]:
                deltas += self._event(event)
        if text and not deltas:
            self._noise = text[-_SHOWN:]
        return deltas

    def parts(self, *, final: bool) -> tuple[Text | Reasoning, ...]:
        """What was said since the last call. Messages that came before a `final` one count as reasoning."""
        texts = [text for message in self._messages if (text := "".join(message).strip())]
        earlier, said = (texts[:-1], texts[-1:]) if final else ([], texts)
        reasoning = "\n\n".join(filter(None, ["".join(self._reasoning).strip(), *earlier]))
        self._messages, self._reasoning = [], []
        self._understood |= not final
        return (*([Reasoning(reasoning)] if reasoning else ()), *map(Text, said))

    def verdict(self, status: int, stderr: str, *, resumed: bool) -> Stop:
        """Raises `EngineError`. Codes decide first, then the exit status, then the declared patterns."""
        if self._stop and not self._error:
            return self._stop
        if self._error and not isinstance(self._error, _Unexplained):
            raise self._error
        if not self._error and status == 0 and self._understood:
            return "done"
        said = _clean(str(self._error or "") or stderr or self._noise.strip())
        retry_at = self._error.retry_at if self._error else None
        if kind := self._settings.exit_codes.get(status) or self._by_pattern(f"{said}\n{stderr}"):
            raise EngineError(kind, said or _ending(status), retry_at=retry_at)
        if self._error:
            raise EngineError("rejected", said)
        if status == 0:
            raise EngineError(
                "crashed", f"Its output holds no answer. Check output and text_fields. {said}".strip()
            )
        # Most CLIs turn down a session that they have lost in just this way. The runtime tries once afresh.
        answered = self._understood and self._settings.output != "text"
        lost = resumed and status > 0 and not answered and "session_lost" not in self._declared_kinds()
        raise EngineError("session_lost" if lost else "crashed", f"{_ending(status)} {said}".strip())

    def _declared_kinds(self) -> set[ErrorKind]:
        settings = self._settings
        return {*settings.exit_codes.values(), *settings.error_codes.values(), *settings.error_patterns}

    def _by_pattern(self, text: str) -> ErrorKind | None:
        patterns = self._settings.error_patterns.items()
        return next((kind for kind, pattern in patterns if re.search(pattern, text, re.IGNORECASE)), None)

    def _event(self, event: Any) -> list[Delta]:
        if not isinstance(event, dict):
            return []
        try:
            reading = self._parse(event) if self._parse else None
        except Exception as error:
            raise blame(self._settings.preset, "cannot read an event", error) from error
        if reading is not None:
            return self._take(reading, "callback")
        settings = self._settings
        failure = self._failure(event)
        # A field that the user has named is believed, whoever's words it holds.
        foreign = "text_fields" not in settings.model_fields_set and any(
            event.get(key) in _NOT_THE_MODEL for key in ("role", "type")
        )
        source, text = (not failure and not foreign and fields.text(event, settings.text_fields)) or (
            "",
            None,
        )
        if text is None and not failure:
            self._noise = f"It printed an object with the keys: {', '.join(event)}."[:_SHOWN]
        ids = (
            str(id) for _, id in fields.values(event, settings.session_id_fields) if type(id) in (str, int)
        )
        reading = Reading(
            text=text,
            reasoning=(fields.text(event, settings.reasoning_fields) or ("", None))[1],
            session_id=next(filter(None, ids), None),
            usage=self._usage(event),
            error=failure,
        )
        return self._take(reading, source)

    def _usage(self, event: JsonObject) -> Usage:
        where, known = self._settings.usage_fields, self.usage
        cost = fields.number(event, where.cost_usd)
        return Usage(
            int(fields.number(event, where.input_tokens) or known.input_tokens),
            int(fields.number(event, where.output_tokens) or known.output_tokens),
            int(fields.number(event, where.cached_tokens) or known.cached_tokens),
            known.cost_usd if cost is None else cost,
        )

    def _failure(self, event: JsonObject) -> EngineError | None:
        settings = self._settings
        stated = [value for _, value in fields.values(event, settings.error_fields) if value]
        if not stated:
            return None
        codes = [str(c) for _, c in fields.values(event, settings.error_code_fields) if type(c) in (str, int)]
        words = next((value for value in stated if isinstance(value, str)), " ".join(codes))
        message = _clean(words[:_SHOWN]) or "It reported an error and gave no reason."
        wait = fields.number(event, settings.retry_after_fields)
        retry_at = None if wait is None else time.time() + wait
        status = next((int(code) for code in codes if re.fullmatch(r"[45][0-9][0-9]", code)), None)
        kind = next((settings.error_codes[code] for code in codes if code in settings.error_codes), None)
        if kind is None and (status or classify(None, *codes) != "transient"):
            kind = classify(status, *codes)
        return (EngineError if kind else _Unexplained)(kind or "rejected", message, retry_at=retry_at)

    def _take(self, reading: Reading, source: str) -> list[Delta]:
        if reading.session_id and _USABLE_ID.fullmatch(reading.session_id):
            self.session_id = reading.session_id
        self.usage = reading.usage or self.usage
        if reading.error or reading.stop or reading.text:
            self._error, self._stop = reading.error, reading.stop
        self._understood |= reading.text is not None
        deltas: list[Delta] = []
        if reading.reasoning:
            self._count(reading.reasoning)
            self._reasoning.append(_clean(reading.reasoning))
            deltas.append(ReasoningDelta(self._reasoning[-1]))
        if reading.text and not self._repeats(text := _clean(reading.text), source):
            self._count(text)
            apart = bool(self._messages) and self._settings.text_events == "messages"
            if apart or not self._messages:
                self._messages.append([])
            self._messages[-1].append(text)
            self._source = source
            deltas.append(TextDelta("\n\n" * apart + text))
        return deltas

    def _repeats(self, text: str, source: str) -> bool:
        """Many CLIs stream an answer in one field, and then state it whole in another."""
        if source == self._source or not self._messages:
            return False
        pieces: list[str] = []
        length = 0
        for piece in reversed(self._messages[-1]):
            if length >= len(text):
                break
            pieces.append(piece)
            length += len(piece)
        return "".join(reversed(pieces)).strip() == text.strip()

    def _count(self, text: str) -> None:
        self._size += len(text)
        if self._size > MAX_OUTPUT:
            raise EngineError("crashed", f"It printed more than {MAX_OUTPUT >> 20} MiB.")


def _clean(text: str) -> str:
    """JSON can spell characters that no database or terminal takes."""
    return _UNSTORABLE.sub("\ufffd", text)


def _ending(status: int) -> str:
    return f"It was ended by signal {-status}." if status < 0 else f"It exited with status {status}."
