"""The bytes of a request. Each message is encoded once, however many steps send it."""

import hashlib
import json
import operator
import re
from collections.abc import Sequence
from typing import Any

from veil.core.engine import Brief
from veil.core.messages import Image, JsonObject, Message, Text, ToolCall
from veil.settings.providers import OpenAIProvider
from veil_engines.openai.quirks import Quirk, remedies

_ODD = re.compile(r"[^a-zA-Z0-9_-]")
_PLAIN_ID = re.compile(r"[a-zA-Z0-9]{9}")
# What Gemini takes in place of a signature, on a call that another model made.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
# Elsewhere (seen in llama.cpp b9222), a response format silently keeps the model from calling any tool.
_SCHEMA_WITH_TOOLS = re.compile(r"https://([\w.-]+\.)?(api\.openai\.com|openai\.azure\.com)/")
_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Requests:
    """Encodes one session's requests."""

    def __init__(self, provider: OpenAIProvider) -> None:
        self._provider = provider
        self._quirks: frozenset[Quirk] = frozenset()
        self._brief: Brief | None = None
        self._history: list[Message] = []
        self._pieces: list[bytes] = []
        self._images: list[JsonObject] = []
        """Of the latest results. A tool message cannot hold them, so they follow in a user message."""

    def body(self, brief: Brief, history: Sequence[Message]) -> bytes:
        grown = len(history) >= len(self._history) and all(map(operator.is_, self._history, history))
        if not grown or brief != self._brief:
            if self._brief and brief.model != self._brief.model:
                self._quirks = frozenset()
            self._restart(brief)
        for message in history[len(self._history) :]:
            self._append(message)
        return self._joined()

    def adapt(self, complaint: str) -> bool:
        """Change the last request's form to meet a server's complaint, for good. False if nothing would."""
        assert self._brief is not None
        brief, history, refused = self._brief, self._history, self._joined()
        quirks = self._quirks
        for quirk in remedies(complaint):
            if quirk not in quirks:
                self._quirks = quirks | {quirk}
                self._restart(brief)
                if self.body(brief, history) != refused:
                    return True
        self._quirks = quirks
        self._restart(brief)
        return False

    def _restart(self, brief: Brief) -> None:
        self._brief, self._history, self._images = brief, [], []
        self._pieces = [_encode(self._options(brief))[:-1] + b',"messages":[']
        if brief.system_prompt:
            self._add({"role": "system", "content": brief.system_prompt})

    def _joined(self) -> bytes:
        images = [b"," + _encode(message) for message in self._image_messages()]
        return b"".join([*self._pieces, *images, b"]}"])

    def _options(self, brief: Brief) -> JsonObject:
        options: JsonObject = {
            "model": brief.model or self._provider.model,
            "reasoning_effort": brief.effort or self._provider.effort,
        }
        if "no_stream_options" not in self._quirks:
            options["stream_options"] = {"include_usage": True}
        if brief.tools:
            functions = (
                {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
                for tool in brief.tools
            )
            options["tools"] = [{"type": "function", "function": function} for function in functions]
        enforceable = not brief.tools or _SCHEMA_WITH_TOOLS.match(self._provider.base_url)
        if brief.output_schema and enforceable and "no_response_format" not in self._quirks:
            schema = {"name": "answer", "strict": True, "schema": brief.output_schema}
            options["response_format"] = {"type": "json_schema", "json_schema": schema}
        options |= self._provider.extra_body | {"stream": True, "messages": None}
        return {key: value for key, value in options.items() if value is not None}

    def _add(self, message: JsonObject) -> None:
        self._pieces.append(b"," + _encode(message) if len(self._pieces) > 1 else _encode(message))

    def _append(self, message: Message) -> None:
        if message.role == "tool":
            for result in message.results:
                id = self._id(result.call_id)
                self._add({"role": "tool", "tool_call_id": id, "content": result.text or "(no output)"})
                if result.images:
                    self._images += [_part(Text(f"From the result of {id}:")), *map(_part, result.images)]
        else:
            after_result = bool(self._history) and self._history[-1].role == "tool"
            between = self._image_messages() or (
                self._bridge() if after_result and message.role == "user" else []
            )
            self._images = []
            for each in (*between, _user(message) if message.role == "user" else self._assistant(message)):
                self._add(each)
        self._history.append(message)

    def _image_messages(self) -> list[JsonObject]:
        return [*self._bridge(), {"role": "user", "content": self._images}] if self._images else []

    def _bridge(self) -> list[JsonObject]:
        """What must stand between a result and a user message."""
        return [{"role": "assistant", "content": "..."}] if "no_user_after_tool" in self._quirks else []

    def _assistant(self, message: Message) -> JsonObject:
        opaque, calls = message.opaque or {}, message.calls
        encoded: JsonObject = {"role": "assistant", "content": message.text or (None if calls else "...")}
        if "no_reasoning" not in self._quirks:
            encoded |= opaque.get("message", {})
            if "pad_reasoning" in self._quirks:
                encoded.setdefault("reasoning_content", " ")  # some servers count "" as missing
        if calls:
            extras = dict(enumerate(opaque.get("calls", ())))
            if "pad_signatures" in self._quirks and not extras:
                extras[0] = _UNSIGNED
            encoded["tool_calls"] = [self._call(call, extras.get(n)) for n, call in enumerate(calls)]
        return encoded

    def _call(self, call: ToolCall, extra: JsonObject | None) -> JsonObject:
        # A model can make up a name that its own server then refuses in the history.
        function = {"name": _ODD.sub("_", call.name)[:64], "arguments": _dumps(call.arguments)}
        encoded: JsonObject = {"id": self._id(call.id), "type": "function", "function": function}
        return encoded | {"extra_content": extra} if extra else encoded

    def _id(self, id: str) -> str:
        if "plain_ids" not in self._quirks or _PLAIN_ID.fullmatch(id):
            return id
        digest = hashlib.sha256(id.encode(errors="replace")).digest()
        return "".join("0123456789abcdefghijklmnopqrstuvwxyz"[byte % 36] for byte in digest[:9])


def _user(message: Message) -> JsonObject:
    parts = [part for part in message.parts if isinstance(part, Text | Image)]
    plain = all(isinstance(part, Text) for part in parts)
    return {"role": "user", "content": message.text if plain else [_part(part) for part in parts]}


def _part(part: Text | Image) -> JsonObject:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return {"type": "image_url", "image_url": {"url": f"data:{part.media_type};base64,{part.data}"}}


def _encode(value: Any) -> bytes:
    return _dumps(value).encode(errors="replace")
