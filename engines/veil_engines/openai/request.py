"""The bytes of a request, in either wire format. Each message is encoded once, however many steps send it."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from veil.core.engine import Brief
from veil.core.messages import Image, JsonObject, Message, ToolCall
from veil.settings.providers import OpenAIProvider
from veil_engines.openai.repairs import RequestForm
from veil_engines.openai.reply import StreamedReply

NO_OUTPUT = "(no output)"
_ODD = re.compile(r"[^a-zA-Z0-9_-]")
_OPENAI = re.compile(
    r"https://([\w.-]+\.)?(api\.openai\.com|(openai|cognitiveservices|services\.ai)\.azure\.(com|us))(:443)?(/|$)",
    re.IGNORECASE,
)
_OPENROUTER = re.compile(r"https://([\w.-]+\.)?openrouter\.ai/", re.IGNORECASE)
_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def is_openai(provider: OpenAIProvider) -> bool:
    """Whether OpenAI or Azure serves it."""
    return bool(_OPENAI.match(provider.base_url))


class RequestEncoder(ABC):
    """Encodes a growing history under one brief and in one form. Each wire format has a subclass."""

    route: ClassVar[str]
    _list: ClassVar[str]
    """The key of the conversation in the body."""

    def __init__(self, provider: OpenAIProvider, brief: Brief, form: RequestForm) -> None:
        self.provider, self.brief, self.form = provider, brief, form
        self.history: Sequence[Message] = ()
        """The latest that was encoded, as it was given."""
        self._model = brief.model or provider.model
        self._effort = brief.effort or provider.effort
        self._tools = form.tools(brief.tools)
        # Claude is cached only where a request asks for it, through whichever gateway.
        self._asks_for_cache = "claude" in (self._model or "").lower() and "cache_control" not in form.omitted
        self._encoded: list[Message] = []
        self._pieces: list[bytes] = []

    def body(self, history: Sequence[Message]) -> bytes:
        self.history, messages = history, self.form.messages(history)
        if not self._encoded or messages[: len(self._encoded)] != self._encoded:
            self._restart(messages)
        for message in messages[len(self._encoded) :]:
            self._append(message)
            self._encoded.append(message)
        return b"".join([*self._finished_pieces(), b"]}"])

    @abstractmethod
    def reply(self) -> StreamedReply:
        """A reader for the answer to one request."""

    @abstractmethod
    def _options(self, conversation_id: str) -> JsonObject:
        """Every key but the conversation. None leaves one out."""

    @abstractmethod
    def _append(self, message: Message) -> None: ...

    def _extra_body(self) -> JsonObject:
        return self.provider.extra_body

    def _finished_pieces(self) -> Sequence[bytes]:
        """With whatever stands only at the end of a request."""
        return self._pieces

    def _restart(self, messages: Sequence[Message]) -> None:
        # The same in every process, until a summary changes the start and no cache is of use anyway.
        start = [(first.created_at, first.text) for first in messages[:1]]
        id = hashlib.sha256(encode(start)).hexdigest()[:32]
        options = self._options(id)
        if _OPENROUTER.match(self.provider.base_url):
            options["session_id"] = id  # keeps it on one upstream, which has the cache
        options = {key: value for key, value in options.items() if key not in self.form.omitted}
        options |= self._extra_body() | {"stream": True, self._list: None}
        head = encode({key: value for key, value in options.items() if value is not None})
        self._encoded, self._pieces = [], [b'%s,"%s":[' % (head[:-1], self._list.encode())]

    def _add(self, item: JsonObject) -> None:
        self._pieces.append(b"," + encode(item) if len(self._pieces) > 1 else encode(item))

    def _output_format(self) -> JsonObject | None:
        # Elsewhere (seen in llama.cpp b9222), a response format silently keeps the model from calling a tool.
        enforceable = not self._tools or is_openai(self.provider)
        if not self.brief.output_schema or not enforceable or "no_output_schema" in self.form.quirks:
            return None
        return {"name": "answer", "strict": True, "schema": self.brief.output_schema}


def function(call: ToolCall) -> JsonObject:
    # A model can make up a name that its own server then refuses in the history.
    return {"name": _ODD.sub("_", call.name)[:64], "arguments": _dumps(call.arguments)}


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.data}"


def encode(value: Any) -> bytes:
    return _dumps(value).encode(errors="replace")
