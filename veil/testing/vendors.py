"""How a scripted model counts tokens, and the rules of particular vendors that it can keep."""

import base64
import hashlib
import json
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal

from veil.core.messages import JsonObject
from veil.testing.actions import End, Event, Fail
from veil.testing.anthropic_messages import foreign_thinking
from veil.testing.chat_completions import chunk
from veil.testing.seen import Item, Seen

Vendor = Literal["openai", "chatgpt", "anthropic", "openrouter", "deepseek", "groq", "mistral", "ollama"]

_IMAGE_TOKENS = 1500
_CHAT_ONLY = ("max_tokens", "max_completion_tokens", "reasoning_effort", "response_format", "seed", "stop")


def count_tokens(seen: Seen) -> int:
    """Four ASCII characters to a token, two of most other alphabets, and one of Chinese or Japanese."""
    tools = _text_tokens(json.dumps(seen.body.get("tools") or "", ensure_ascii=False))
    items = sum(map(_item_tokens, seen.items))
    return _text_tokens(seen.system) + tools + items + _IMAGE_TOKENS * len(seen.images)


def _item_tokens(item: Item) -> int:
    return 4 + _text_tokens(item.call.name + str(item.call.arguments) if item.call else item.text)


def _text_tokens(text: str) -> int:
    plain = len(text.encode("ascii", "ignore"))
    return plain // 4 + (len(text.encode(errors="replace")) - len(text)) // 2


class VendorRules:
    """What every server does: it refuses a request over its window, in the words of the wire format."""

    def __init__(self, window: int | None) -> None:
        self.window = window

    def page(self, path: str) -> JsonObject | None:
        """The answer to a GET, where it is not the usual one."""
        return None

    def admit(self, seen: Seen) -> Fail | None:
        if self.window is None or (size := count_tokens(seen)) <= self.window:
            return None
        if seen.engine == "claude-cli":
            return Fail(400, message=f"prompt is too long: {size} tokens > {self.window} maximum")
        if "input" in seen.body:
            return Fail.overflow()  # Responses states no figures
        words = f"This model's maximum context length is {self.window} tokens."
        words += f" However, your messages resulted in {size} tokens."
        return Fail(400, "context_length_exceeded", words)

    def bill(self, seen: Seen, end: End) -> End:
        return end

    def dress(self, seen: Seen, events: Iterable[Event]) -> Iterable[Event]:
        """The stream as this vendor sends it."""
        return events


class _OpenAIRules(VendorRules):
    def admit(self, seen: Seen) -> Fail | None:
        chat = "messages" in seen.body
        if chat and seen.tools and seen.effort != "none":
            words = f"Function tools with reasoning_effort are not supported for {seen.model} in"
            words += " /v1/chat/completions. To use function tools, use /v1/responses"
            return Fail(400, message=f"{words} or set reasoning_effort to 'none'.")
        if not chat and (odd := next((key for key in _CHAT_ONLY if key in seen.body), None)):
            return Fail(400, "unknown_parameter", f"Unknown parameter: '{odd}'.")
        for tool in (tool.get("function", tool) for tool in seen.body.get("tools", ())):
            nodes = _objects(tool.get("parameters"))
            if any(node.get("type") == "array" and "items" not in node for node in nodes):
                words = f"Invalid schema for function '{tool['name']}': array schema missing items."
                return Fail(400, "invalid_function_parameters", words)
        return super().admit(seen)


class _ChatGptRules(VendorRules):
    """The backend that Codex reaches with a ChatGPT login. Reasoning is encrypted for one account."""

    def admit(self, seen: Seen) -> Fail | None:
        if "version" not in seen.headers:
            return Fail(404, message=f"Model not found {seen.model}")
        if not seen.model.startswith("gpt-"):
            words = f"The '{seen.model}' model is not supported when using Codex with a ChatGPT account."
            return Fail(400, message=words)
        if any(item.get("encrypted_content") not in (None, _seal(seen)) for item in seen.body["input"]):
            return Fail(400, "invalid_encrypted_content", "The encrypted content could not be verified.")
        return super().admit(seen)

    def dress(self, seen: Seen, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            if isinstance(event, dict) and "encrypted_content" in event.get("item", ()):
                event["item"]["encrypted_content"] = _seal(seen)
            yield event


class _AnthropicRules(VendorRules):
    """Claude, on its own API or behind a Chat Completions gateway with LiteLLM's `thinking_blocks`."""

    _cached = 0

    def admit(self, seen: Seen) -> Fail | None:
        headers = (base64.b64decode(image.data[:32]) for image in seen.images)
        if any(head[1:4] == b"PNG" and max(struct.unpack(">II", head[16:])) > 8000 for head in headers):
            words = "At least one of the image dimensions exceed max allowed size: 8000 pixels"
            return Fail(400, message=words)
        foreign = foreign_thinking(seen) if seen.engine == "claude-cli" else None
        for index, message in enumerate(seen.body.get("messages", ())):
            blocks = message.get("thinking_blocks", ())
            if index == foreign or any(
                block.get("signature") != _sign(seen, index, block["thinking"]) for block in blocks
            ):
                words = f"messages.{index}.content.0: Invalid `signature` in `thinking` block."
                return Fail(400, message=f"{words} The block is bound to a different conversation.")
        return super().admit(seen)

    def bill(self, seen: Seen, end: End) -> End:
        if not any("cache_control" in node for node in _objects(seen.body)):
            return end
        size = end.input_tokens or 0
        read, self._cached = min(self._cached, size), size
        return replace(end, cached_tokens=read, cache_write_tokens=size - read)

    def dress(self, seen: Seen, events: Iterable[Event]) -> Iterator[Event]:
        thought = ""
        for event in events:
            delta = event["choices"][0]["delta"] if isinstance(event, dict) and event.get("choices") else {}
            if piece := delta.get("reasoning_content"):
                thought += piece
                delta["thinking_blocks"] = [{"type": "thinking", "thinking": piece, "signature": ""}]
            elif thought:  # the signed block repeats the whole text
                signature = _sign(seen, len(seen.body["messages"]), thought)
                block = {"type": "thinking", "thinking": thought, "signature": signature}
                yield chunk({"thinking_blocks": [block]})
                thought = ""
            yield event


class _OpenRouterRules(_AnthropicRules):
    def page(self, path: str) -> JsonObject | None:
        return {"data": [{"id": "scripted", "context_length": self.window}]} if path == "/v1/models" else None


class _DeepSeekRules(VendorRules):
    def admit(self, seen: Seen) -> Fail | None:
        if seen.images:
            words = "Failed to deserialize the JSON body into the target type: unknown variant `image_url`"
            return Fail(400, message=f"{words}, expected `text`")
        return super().admit(seen)


class _GroqRules(VendorRules):
    """The window is its limit of tokens per minute."""

    def admit(self, seen: Seen) -> Fail | None:
        if self.window is None or (size := count_tokens(seen)) <= self.window:
            return None
        words = f"Request too large for model `{seen.model}` on tokens per minute (TPM): Limit {self.window},"
        return Fail(413, "rate_limit_exceeded", f"{words} Requested {size}, please reduce your message size.")


class _MistralRules(VendorRules):
    """As its chat template has it: calls and their results do not count as turns."""

    def admit(self, seen: Seen) -> Fail | None:
        roles = [message["role"] for message in seen.body["messages"] if not message.get("tool_calls")]
        if not re.fullmatch("(ua)*u", "".join(role[0] for role in roles if role in ("user", "assistant"))):
            return Fail(400, message="conversation roles must alternate user/assistant/user/assistant/...")
        return super().admit(seen)


class _OllamaRules(VendorRules):
    def __init__(self, window: int | None) -> None:
        super().__init__(window or 4096)

    def page(self, path: str) -> JsonObject | None:
        loaded = {"name": "scripted:latest", "context_length": self.window}
        return {"models": [loaded]} if path == "/api/ps" else None

    def admit(self, seen: Seen) -> None:
        """It drops the oldest messages, and says nothing."""
        excess = count_tokens(seen) - (self.window or 0)
        while excess > 0 and len(seen.items) > 1:
            excess -= _item_tokens(seen.items.pop(0))

    def bill(self, seen: Seen, end: End) -> End:
        return replace(end, input_tokens=min(end.input_tokens or 0, self.window or 0))


RULES: dict[Vendor | None, type[VendorRules]] = {
    None: VendorRules,
    "openai": _OpenAIRules,
    "chatgpt": _ChatGptRules,
    "anthropic": _AnthropicRules,
    "openrouter": _OpenRouterRules,
    "deepseek": _DeepSeekRules,
    "groq": _GroqRules,
    "mistral": _MistralRules,
    "ollama": _OllamaRules,
}


def _seal(seen: Seen) -> str:
    account = seen.headers.get("chatgpt-account-id") or seen.headers.get("authorization", "")
    return hashlib.sha256(account.encode()).hexdigest()


def _sign(seen: Seen, index: int, thought: str) -> str:
    """A signature holds for its text, and for the tools and the messages before it."""
    contents = [message.get("content") or "" for message in seen.body["messages"][:index]]
    texts = [c if isinstance(c, str) else "".join(part.get("text", "") for part in c) for c in contents]
    return hashlib.sha256(json.dumps([seen.body.get("tools"), texts, thought]).encode()).hexdigest()


def _objects(value: Any) -> Iterator[JsonObject]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _objects(inner)
