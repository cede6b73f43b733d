"""OpenAI's Chat Completions format, which the `openai` engine speaks."""

import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from veil.core.messages import JsonObject
from veil.testing.actions import Action, Call, End, Event, Fail, Pause, Say, Think
from veil.testing.seen import Item, Offer, Seen, add_call, add_image

_MAX_ID = 40
_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}
_FINISH = {"done": "stop", "length": "length", "refusal": "content_filter"}


def read(seen: Seen) -> None:
    body = seen.body
    seen.offers = {
        tool["function"]["name"]: Offer(tool["function"]["name"]) for tool in body.get("tools", ())
    }
    seen.effort = body.get("reasoning_effort")
    seen.output_schema = body.get("response_format", {}).get("json_schema", {}).get("schema")
    for message in body["messages"]:
        role, content, calls = message["role"], message.get("content"), message.get("tool_calls")
        text = _text(seen, role, content) if isinstance(content, list) else content or ""
        if message.get("reasoning_content"):
            seen.items.append(Item("reasoning", message["reasoning_content"]))
        if role in ("system", "developer"):
            seen.system += text
        elif role == "tool":
            seen.items.append(Item("result", text, message["tool_call_id"]))
        elif text:
            seen.items.append(Item(role, text))
        elif not content and not calls:
            seen.flaws.append(f"a message of the {role} is empty")
        for call in calls or ():
            add_call(seen, call["id"], call["function"]["name"], call["function"]["arguments"])
            if len(call["id"]) > _MAX_ID:
                seen.flaws.append(f"tool call id {call['id']} is longer than {_MAX_ID} characters")


def _text(seen: Seen, role: str, parts: list[JsonObject]) -> str:
    for part in parts:
        if part["type"] == "image_url":
            add_image(seen, part["image_url"]["url"])
            if role != "user":
                seen.flaws.append("only a user message may hold an image")
    return "\n\n".join(part["text"] for part in parts if part["type"] == "text")


def chunk(delta: JsonObject | None = None, finish: str | None = None, **more: Any) -> JsonObject:
    """One Chat Completions chunk for `Raw`. `more` sets its other keys: `chunk(choices=[], usage=...)`."""
    choice = {"index": 0, "delta": delta or {}, "finish_reason": finish}
    return {"id": "c", "object": "chat.completion.chunk", "created": 1, "choices": [choice], **more}


def write(seen: Seen, actions: Sequence[Action], end: End) -> Iterator[Event]:
    yield chunk({"role": "assistant"}, model=seen.model)
    calls = 0
    for action in actions:
        match action:
            case Say(text):
                yield chunk({"content": text})
            case Think(text):
                yield chunk({"reasoning_content": text})
            case Call(name, arguments, id):
                function = {"name": _offered(seen, name), "arguments": json.dumps(arguments)}
                call = {"index": calls, "id": id or f"call_{secrets.token_hex(8)}", "type": "function"}
                yield chunk({"tool_calls": [call | {"function": function}]})
                calls += 1
            case Fail(fault="error_event"):
                yield {"error": {"code": action.code or "server_error", "message": action.message}}
                return
            case Pause() | Fail():
                yield action
    yield chunk({}, "tool_calls" if calls and end.reason == "done" else _FINISH[end.reason])
    usage: JsonObject = {
        "prompt_tokens": end.input_tokens,
        "completion_tokens": end.output_tokens,
        "total_tokens": (end.input_tokens or 0) + end.output_tokens,
        "prompt_tokens_details": {
            "cached_tokens": end.cached_tokens,
            "cache_write_tokens": end.cache_write_tokens,
        },
    }
    yield chunk(choices=[], usage=usage if end.cost_usd is None else usage | {"cost": end.cost_usd})
    yield "data: [DONE]\n\n"


def _offered(seen: Seen, name: str) -> str:
    """Other CLIs speak this format too, and put a prefix on the tools of an MCP server."""
    if name in seen.offers:
        return name
    return next((tool for tool in seen.offers if tool.endswith(f"veil__{name}")), name)


def whole(seen: Seen) -> JsonObject:
    choice = {"index": 0, "message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}
    return {"id": "c", "object": "chat.completion", "created": 1, "model": seen.model, "choices": [choice]}


def refuse(fail: Fail) -> tuple[JsonObject, dict[str, str]]:
    code, message = fail.code or _CODES.get(fail.status), fail.message
    if fail.fault == "usage_limit":
        code = "insufficient_quota"
    elif fail.fault == "overflow":
        code, message = "context_length_exceeded", "This model's maximum context length was exceeded."
    kind = "server_error" if fail.status >= 500 else "invalid_request_error"
    return {"error": {"type": fail.code or kind, "code": code, "message": message}}, {}
