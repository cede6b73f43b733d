"""The Chat Completions format: its requests and its stream.

A reply's `opaque` holds the fields to send back: the "message" ones, and those of the "calls" in order.
"""

from collections.abc import Sequence
from typing import Any

from veil.core.engine import Stop
from veil.core.errors import EngineError
from veil.core.messages import Image, JsonObject, Message, Text, ToolCall
from veil_engines.openai.reply import StreamedReply, read_usage, typed
from veil_engines.openai.request import NO_OUTPUT, RequestEncoder, data_url, encode, function
from veil_engines.openai.tool_calls import mended

# What Gemini takes in place of a signature, on a call that another model made.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_BRIDGE = {"role": "assistant", "content": "..."}
_STOPS: dict[str, Stop] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "refusal",
    "refusal": "refusal",
    "safety": "refusal",
}
_FAILED = ("error", "abort", "network_error", "insufficient_system_resource")
_READABLE = {"reasoning.text": "text", "reasoning.summary": "summary", "thinking": "thinking"}


class ChatEncoder(RequestEncoder):
    route = "chat/completions"
    _list = "messages"

    def reply(self) -> StreamedReply:
        return ChatReply()

    def _options(self, conversation_id: str) -> JsonObject:
        functions = (
            {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
            for tool in self._tools
        )
        schema = self._output_format()
        return {
            "model": self._model,
            "reasoning_effort": self._effort,
            "stream_options": {"include_usage": True},
            "tools": [{"type": "function", "function": each} for each in functions] or None,
            "response_format": schema and {"type": "json_schema", "json_schema": schema},
        }

    def _restart(self, messages: Sequence[Message]) -> None:
        super()._restart(messages)
        self._images: list[JsonObject] = []
        """Of the latest results. A tool message cannot hold them, so they follow in a user message."""
        self._last: JsonObject = {}
        if self.brief.system_prompt:
            system = {"role": "system", "content": self.brief.system_prompt}
            self._add(_cached(system) if self._asks_for_cache else system)

    def _add(self, item: JsonObject) -> None:
        super()._add(item)
        self._last = item

    def _finished_pieces(self) -> Sequence[bytes]:
        pieces = self._pieces
        if self._asks_for_cache and self._last.get("content"):
            pieces = [*pieces[:-1], b"," * (len(pieces) > 2) + encode(_cached(self._last))]
        if self._images:
            pieces = [*pieces, *(b"," + encode(item) for item in self._after_results([]))]
        return pieces

    def _append(self, message: Message) -> None:
        if message.role == "tool":
            for result in message.results:
                self._add(
                    {"role": "tool", "tool_call_id": result.call_id, "content": result.text or NO_OUTPUT}
                )
                if result.images:
                    label = Text(f"From the result of {result.call_id}:")
                    self._images += [_part(label), *map(_part, result.images)]
            return
        if message.role == "user":
            items = self._after_results([part for part in message.parts if isinstance(part, Text | Image)])
        else:
            items = [*self._after_results([]), self._assistant(message)]
        self._images = []
        for item in items:
            self._add(item)

    def _after_results(self, parts: Sequence[Text | Image]) -> list[JsonObject]:
        """The user message with the images of the latest results and these parts, if there are any."""
        if not self._images and not parts:
            return []
        texts = [part.text for part in parts if isinstance(part, Text)]
        plain = not self._images and len(texts) == len(parts)
        user = {
            "role": "user",
            "content": "\n\n".join(texts) if plain else [*self._images, *map(_part, parts)],
        }
        bridged = "alternate_roles" in self.form.quirks and self._last.get("role") == "tool"
        return [_BRIDGE, user] if bridged else [user]

    def _assistant(self, message: Message) -> JsonObject:
        opaque, calls, quirks = message.opaque or {}, message.calls, self.form.quirks
        encoded: JsonObject = {"role": "assistant", "content": message.text or (None if calls else "...")}
        if self.form.keeps_reasoning(message):
            encoded |= opaque.get("message", {})
        if "pad_reasoning" in quirks and "no_reasoning" not in quirks:
            encoded.setdefault("reasoning_content", " ")  # some servers count "" as missing
        if calls:
            extras = (
                dict(enumerate(opaque.get("calls", ()))) if message.seq >= self.form.reasoning_from else {}
            )
            if "pad_signatures" in quirks and not extras:
                extras[0] = _UNSIGNED
            encoded["tool_calls"] = [_call(call, extras.get(n)) for n, call in enumerate(calls)]
        return encoded


def _call(call: ToolCall, extra: JsonObject | None) -> JsonObject:
    encoded: JsonObject = {"id": call.id, "type": "function", "function": function(call)}
    return encoded | {"extra_content": extra} if extra else encoded


def _part(part: Text | Image) -> JsonObject:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return {"type": "image_url", "image_url": {"url": data_url(part)}}


def _cached(message: JsonObject) -> JsonObject:
    """The message, marked so that the provider caches the request up to its end."""
    content = message["content"]
    *parts, last = [_part(Text(content))] if isinstance(content, str) else content
    return message | {"content": [*parts, last | {"cache_control": {"type": "ephemeral"}}]}


class ChatReply(StreamedReply):
    def __init__(self) -> None:
        super().__init__()
        self._verbatim: dict[str, list[str]] = {}
        self._blocks: dict[str, list[JsonObject]] = {}
        self._extra: JsonObject = {}

    def _opaque(self, extras: list[JsonObject]) -> JsonObject:
        fields: JsonObject = {name: mended("".join(pieces)) for name, pieces in self._verbatim.items()}
        fields |= {name: _joined(fragments) for name, fragments in self._blocks.items()}
        if self._extra:
            fields["extra_content"] = self._extra
        return ({"message": fields} if fields else {}) | ({"calls": extras} if any(extras) else {})

    def _add_event(self, event: JsonObject) -> None:
        if self.model is None:
            self.model = mended(typed(event.get("model"), str)) or None
        choices = typed(event.get("choices"), list)
        choice = typed(choices[0], dict) if choices else {}
        if usage := event.get("usage") or choice.get("usage"):
            self.usage = read_usage(typed(usage, dict))  # a running total, where it comes more than once
        if choice.get("index"):  # an alternative, which `n` in extra_body asked for
            return
        reason = typed(choice.get("finish_reason"), str).lower()
        if reason in _FAILED or choice.get("error"):
            raise self._failure(choice.get("error") or f"finish_reason is {reason}")
        if reason == "model_context_window_exceeded":  # z.ai
            raise EngineError("overflow", "The reply ran into the end of the context window.")
        if delta := choice.get("delta") if "delta" in choice else choice.get("message"):
            self._add_delta(typed(delta, dict))
        if reason:
            self.finished, self.stop = True, _STOPS.get(reason, self.stop)

    def _add_delta(self, delta: JsonObject) -> None:
        text, thought = _content(delta.get("content"))
        if len(delta) > 1 or "content" not in delta:
            thought += self._add_reasoning(delta)
            for fragment in typed(delta.get("tool_calls"), list):
                self._add_call(typed(fragment, dict))
            if refusal := typed(delta.get("refusal"), str):
                text, self.stop = text + refusal, "refusal"
        if thought:
            self._show(thought)
        if text:
            self._say(text)

    def _add_call(self, fragment: JsonObject) -> None:
        called = typed(fragment.get("function"), dict)
        self._calls.add(
            None if fragment.get("index") is None else typed(fragment["index"], int),
            str(fragment.get("id") or ""),
            typed(called.get("name"), str),
            called.get("arguments"),
            typed(fragment.get("extra_content"), dict),
        )

    def _add_reasoning(self, delta: JsonObject) -> str:
        """Keep each form that the reasoning came in, and give its text once."""
        thought = ""
        for name in ("reasoning_content", "reasoning"):
            if piece := typed(delta.get(name), str):
                self._verbatim.setdefault(name, []).append(piece)
                thought = piece
        for name in ("reasoning_details", "thinking_blocks"):  # OpenRouter's and LiteLLM's
            if blocks := [typed(block, dict) for block in typed(delta.get(name), list)]:
                readable = "".join(
                    typed(block.get(key), str) for block in blocks if (key := _text_key(block))
                )
                self._blocks.setdefault(name, []).extend(blocks)
                if name == "reasoning_details":  # LiteLLM's text is in `reasoning_content` too
                    thought = thought or readable
        self._extra |= typed(delta.get("extra_content"), dict)
        return thought


def _content(content: Any) -> tuple[str, str]:
    """The text and the reasoning in `content`, which Mistral sends as a list of parts."""
    if not isinstance(content, list):
        return typed(content, str), ""
    parts = [typed(part, dict) for part in content]
    thinking = [typed(inner, dict) for part in parts for inner in typed(part.get("thinking"), list)]
    text, thought = ("".join(typed(part.get("text"), str) for part in some) for some in (parts, thinking))
    return text, thought


def _text_key(block: JsonObject) -> str | None:
    return _READABLE.get(str(block.get("type")))


def _joined(fragments: list[JsonObject]) -> list[JsonObject]:
    """The blocks of reasoning that were cut into these. A signature is valid only for its whole text."""
    blocks: list[tuple[JsonObject, list[str]]] = []
    for fragment in fragments:
        key = _text_key(fragment)
        if key and blocks and _continues(blocks[-1][0], fragment):
            blocks[-1][0].update({name: value for name, value in fragment.items() if value})
        else:
            blocks.append((dict(fragment), []))
        text, pieces = fragment.get(key) if key else None, blocks[-1][1]
        # LiteLLM repeats the whole text beside the signature.
        if text and not (fragment.get("signature") and text == "".join(pieces)):
            pieces.append(text)
    return [
        block | {str(_text_key(block)): mended("".join(text))} if text else block for block, text in blocks
    ]


def _continues(block: JsonObject, fragment: JsonObject) -> bool:
    same = all(block.get(key) == fragment.get(key) for key in ("type", "index"))
    return same and not block.get("signature") and fragment.get("id") in (None, block.get("id"))
