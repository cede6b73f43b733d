"""The Responses format: its requests and its stream. Nothing is stored on the server.

A reply's `opaque` holds the "phases" of its texts, and its "reasoning" items, each with the number of texts
and calls that came before it.
"""

from typing import Any

from veil.core.engine import Stop
from veil.core.events import TextDelta
from veil.core.messages import Image, JsonObject, Message, Text, ToolCall
from veil.settings.providers import OpenAIProvider
from veil_engines.openai.reply import StreamedReply, read_usage, typed
from veil_engines.openai.request import NO_OUTPUT, RequestEncoder, data_url, function, is_openai
from veil_engines.openai.tool_calls import mended

_SHARED_KEYS = {
    *("metadata", "parallel_tool_calls", "safety_identifier", "service_tier", "store", "temperature"),
    *("top_p", "user", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
_OWN_KEYS = {"include", "max_output_tokens", "max_tool_calls", "reasoning", "text", "truncation"}
_CHAT_ONLY_KEYS = {
    *("frequency_penalty", "logit_bias", "logprobs", "messages", "modalities", "n", "prediction"),
    *("presence_penalty", "seed", "stop", "stream_options"),
}
_STOPS: dict[str, Stop] = {"content_filter": "refusal"}
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


def prefers_responses(provider: OpenAIProvider) -> bool:
    """Where `api` is not set, and no refusal has shown otherwise."""
    path = provider.base_url.partition("?")[0].rstrip("/")
    if path.endswith("/responses"):
        return True
    extra = {key for key, value in provider.extra_body.items() if value is not None}
    # An Azure URL that names a deployment has only Chat Completions below it.
    return is_openai(provider) and "/deployments/" not in path and extra <= _SHARED_KEYS | _OWN_KEYS


class ResponsesEncoder(RequestEncoder):
    route = "responses"
    _list = "input"

    def reply(self) -> StreamedReply:
        return ResponsesReply()

    def _options(self, conversation_id: str) -> JsonObject:
        functions = (
            {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
            for tool in self._tools
        )
        return {
            "model": self._model,
            "instructions": self.brief.system_prompt or None,
            "store": False,
            "include": ["reasoning.encrypted_content"],
            # Tools are strict by default here, which would make every optional argument required.
            "tools": [{"type": "function", **each, "strict": False} for each in functions] or None,
            "prompt_cache_key": conversation_id if is_openai(self.provider) else None,
            "cache_control": {"type": "ephemeral"} if self._asks_for_cache else None,
        }

    def _extra_body(self) -> JsonObject:
        """With the options that it may add to, and with Chat Completions' keys under their names here."""
        extra = {key: value for key, value in self.provider.extra_body.items() if key not in _CHAT_ONLY_KEYS}
        for key in ("max_tokens", "max_completion_tokens"):
            if (limit := extra.pop(key, None)) is not None:
                extra.setdefault("max_output_tokens", limit)
        if "tool_choice" in extra:
            extra["tool_choice"] = _flattened(extra["tool_choice"], "function")
        effort, schema = extra.pop("reasoning_effort", self._effort), self._output_format()
        summarised = effort not in (None, "none") and "summary" not in self.form.omitted
        form = _flattened(
            extra.pop("response_format", schema and {"type": "json_schema", **schema}), "json_schema"
        )
        groups = {
            "reasoning": {"effort": effort, "summary": "auto" if summarised else None},
            "text": {"format": form, "verbosity": extra.pop("verbosity", None)},
        }
        for key, group in groups.items():
            if isinstance(given := extra.get(key, {}), dict):
                extra[key] = {
                    name: value for name, value in (group | given).items() if value is not None
                } or None
        return extra

    def _append(self, message: Message) -> None:
        if message.role == "assistant":
            self._append_reply(message)
        elif message.role == "user":
            content = [_part(part) for part in message.parts if isinstance(part, Text | Image)]
            self._add({"type": "message", "role": "user", "content": content})
        for result in message.results:
            text = result.text or NO_OUTPUT
            output = [_part(Text(text)), *map(_part, result.images)] if result.images else text
            self._add({"type": "function_call_output", "call_id": result.call_id, "output": output})

    def _append_reply(self, message: Message) -> None:
        opaque = message.opaque or {}
        phases = dict(enumerate(opaque.get("phases", ())))
        usual = "commentary" if message.calls else "final_answer"
        parts = [part for part in message.parts if isinstance(part, Text | ToolCall)]
        reasoning = opaque.get("reasoning", ()) if self.form.keeps_reasoning(message) else ()
        for position, part in enumerate(parts):
            # Reasoning that nothing follows is refused, so the last part takes what is left.
            for before, item in reasoning:
                if min(before, len(parts) - 1) == position:
                    self._add(item)
            if isinstance(part, ToolCall):
                self._add({"type": "function_call", "call_id": part.id, **function(part)})
                continue
            phase = {} if "phase" in self.form.omitted else {"phase": phases.get(position) or usual}
            content = [{"type": "output_text", "text": part.text}]
            self._add({"type": "message", "role": "assistant", "content": content, **phase})


def _part(part: Text | Image) -> JsonObject:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}


def _flattened(value: Any, inner: str) -> Any:
    """Chat Completions puts under the key `inner` what stands beside `type` here."""
    nested = isinstance(value, dict) and isinstance(value.get(inner), dict)
    return {"type": inner, **value[inner]} if nested else value


class ResponsesReply(StreamedReply):
    def __init__(self) -> None:
        super().__init__()
        self._items = 0
        self._spoken = 0
        """How many of the items were texts or calls."""
        self._streamed: set[str] = set()
        """The kinds of item whose deltas have come since the last of that kind was done."""
        self._phases: list[str | None] = []
        self._reasoning: list[tuple[int, JsonObject]] = []

    def _opaque(self, extras: list[JsonObject]) -> JsonObject:
        reasoning = {"reasoning": [list(pair) for pair in self._reasoning]} if self._reasoning else {}
        return reasoning | ({"phases": self._phases} if any(self._phases) else {})

    def _add_event(self, event: JsonObject) -> None:
        match typed(event.get("type"), str):
            case "response.output_text.delta" | "response.refusal.delta":
                self._add_text("message", typed(event.get("delta"), str))
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self._add_text("reasoning", typed(event.get("delta"), str))
            case "response.reasoning_summary_part.added" if self._thoughts:
                self._show("\n\n")
            case "response.output_item.done":
                self._add_item(typed(event.get("item"), dict))
            case kind if kind in _ENDINGS:
                self._end(typed(event.get("response"), dict), kind.removeprefix("response."))
            case "" if event.get("object") == "response":  # a gateway that does not stream
                self._end(event, typed(event.get("status"), str))

    def _add_text(self, kind: str, text: str) -> None:
        if not text:
            return
        if kind == "reasoning":
            self._show(text)
        else:
            if kind not in self._streamed and self._phases:  # as `Message.text` joins them
                self._deltas.append(TextDelta("\n\n"))
            self._say(text)
        self._streamed.add(kind)

    def _add_item(self, item: JsonObject) -> None:
        self._items += 1
        kind = typed(item.get("type"), str)
        if kind == "function_call":
            id, name = str(item.get("call_id") or ""), typed(item.get("name"), str)
            self._calls.add(self._items, id, name, item.get("arguments"), {})
            self._spoken += 1
        elif kind in ("message", "reasoning"):
            parts = [typed(part, dict) for part in typed(item.get("summary") or item.get("content"), list)]
            if kind not in self._streamed:
                self._add_text(kind, "".join(typed(p.get("text") or p.get("refusal"), str) for p in parts))
            self._streamed.discard(kind)
            if any(part.get("type") == "refusal" for part in parts):
                self.stop = "refusal"
            if kind == "message":
                self._end_message(typed(item.get("phase"), str))
            elif item.get("encrypted_content") or item.get("content"):  # an id alone means nothing unstored
                kept = {key: value for key, value in item.items() if value is not None and key != "status"}
                self._reasoning.append((self._spoken, {"summary": []} | kept))

    def _end_message(self, phase: str) -> None:
        self._flush()
        if "".join(self._texts[-1]).strip():
            self._phases.append(mended(phase) or None)
            self._texts.append([])
            self._spoken += 1

    def _end(self, response: JsonObject, status: str) -> None:
        if status not in ("completed", "incomplete"):
            raise self._failure(response.get("error") or f"The response ended as {status}")
        output = typed(response.get("output"), list)
        for item in output[self._items :]:  # those that had no event of their own
            self._add_item(typed(item, dict))
        if status == "incomplete":
            reason = typed(response.get("incomplete_details"), dict).get("reason")
            self.stop = _STOPS.get(str(reason), "length")
        self.model = mended(typed(response.get("model"), str)) or None
        self.usage = read_usage(typed(response.get("usage"), dict))
        self.finished = self.closed = True
