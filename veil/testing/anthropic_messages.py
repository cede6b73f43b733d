"""Anthropic's Messages format, which Claude Code speaks."""

import hashlib
import json
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from veil.core.claude_tools import BY_CLAUDE_NAME, BY_VEIL_NAME, PREFIX, as_veil
from veil.core.messages import Image, JsonObject
from veil.testing.actions import Action, Call, End, Event, Fail, Pause, Plan, Say, Think
from veil.testing.seen import Item, Offer, Seen, add_call

_FILE_TOOLS = ("Read", "Write", "Edit")
# What makes Claude Code's own tool act as Veil's does, after an option that only its own has.
_DEFAULTS = {
    "Grep": ("-n", {"output_mode": "content"}),
    "WebFetch": ("prompt", {"prompt": "Return the page."}),
}
_ID = re.compile(r"[a-zA-Z0-9_-]+")
_REMINDER = re.compile(r"\s*<system-reminder>(.*?)</system-reminder>\s*", re.DOTALL)
_STOP = {"done": "end_turn", "length": "max_tokens", "refusal": "refusal"}
_CODES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def read(seen: Seen) -> None:
    body = seen.body
    seen.offers = {_veil_name(tool["name"]): Offer(tool["name"]) for tool in body.get("tools", ())}
    seen.effort = body.get("output_config", {}).get("effort")
    seen.output_schema = body.get("output_config", {}).get("format", {}).get("schema")
    seen.system = "\n\n".join(block["text"] for block in _blocks(body.get("system")))
    for message in body["messages"]:
        blocks = _blocks(message["content"])
        if not blocks and message["role"] != "system":
            seen.flaws.append(f"a message of the {message['role']} is empty")
        for block in blocks:
            _read_block(seen, message["role"], block)


def _blocks(content: Any) -> list[JsonObject]:
    return [{"type": "text", "text": content}] if content and isinstance(content, str) else content or []


def _veil_name(name: str) -> str:
    return BY_CLAUDE_NAME[name].veil if name in BY_CLAUDE_NAME else name.removeprefix(PREFIX)


def _read_block(seen: Seen, role: str, block: JsonObject) -> None:
    match block["type"]:
        case "text" if role == "system":
            seen.items.append(Item("reminder", block["text"]))
        case "text":
            if not block["text"].strip():
                seen.flaws.append("a text block is blank")
            _add_text(seen, Item("user" if role == "user" else "assistant", block["text"]))
        case "image":
            seen.images.append(Image(block["source"]["media_type"], block["source"]["data"]))
        case "thinking":
            if not block.get("signature"):
                seen.flaws.append("a thinking block has no signature")
            seen.items.append(Item("reasoning", block["thinking"]))
        case "tool_use":
            _read_call(seen, block)
        case "tool_result":
            inner = _blocks(block.get("content"))
            text = "\n".join(part["text"] for part in inner if part["type"] == "text")
            _add_text(seen, Item("result", text, block["tool_use_id"]))
            for part in inner:
                if part["type"] == "image":
                    _read_block(seen, role, part)


def _read_call(seen: Seen, block: JsonObject) -> None:
    name, arguments = block["name"], block["input"]
    if isinstance(arguments, dict):
        _, arguments = as_veil(name, arguments)
    add_call(seen, block["id"], _veil_name(name), arguments)
    if not _ID.fullmatch(block["id"]):
        seen.flaws.append(f"tool call id {block['id']} does not match {_ID.pattern}")


def _add_text(seen: Seen, item: Item) -> None:
    pieces = _REMINDER.split(item.text)
    text = "".join(pieces[::2])
    if text or item.kind == "result":
        seen.items.append(item._replace(text=text))
    seen.items.extend(Item("reminder", piece.strip()) for piece in pieces[1::2])


def write(seen: Seen, actions: Sequence[Action], end: End) -> Iterator[Event]:
    usage = {
        "input_tokens": (end.input_tokens or 0) - end.cached_tokens - end.cache_write_tokens,
        "cache_creation_input_tokens": end.cache_write_tokens,
        "cache_read_input_tokens": end.cached_tokens,
        "output_tokens": end.output_tokens,
    }
    opening: JsonObject = {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    yield {"type": "message_start", "message": whole(seen) | opening}
    index, current = -1, None
    for action in actions:
        match action:
            case Fail(fault="error_event"):
                error = {"type": action.code or "api_error", "message": action.message}
                yield {"type": "error", "error": error}
                return
            case Pause() | Fail():
                yield action
            case Say() | Think() | Call():
                block, delta = _content(seen, action)
                if current != block["type"] or current == "tool_use":
                    yield from _close(seen, index, current)
                    index, current = index + 1, block["type"]
                    yield {"type": "content_block_start", "index": index, "content_block": block}
                yield {"type": "content_block_delta", "index": index, "delta": delta}
    yield from _close(seen, index, current)
    calls = end.reason == "done" and any(isinstance(action, Call) for action in actions)
    stop = "tool_use" if calls else _STOP[end.reason]
    yield {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}
    yield {"type": "message_stop"}


def _content(seen: Seen, action: Say | Think | Call) -> tuple[JsonObject, JsonObject]:
    """The empty block that an action belongs in, and its delta."""
    if isinstance(action, Say):
        return {"type": "text", "text": ""}, {"type": "text_delta", "text": action.text}
    if isinstance(action, Think):
        empty = {"type": "thinking", "thinking": "", "signature": ""}
        return empty, {"type": "thinking_delta", "thinking": action.text}
    name, arguments = _spelled(seen, action)
    delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
    id = action.id or f"toolu_{secrets.token_hex(8)}"
    return {"type": "tool_use", "id": id, "name": name, "input": {}}, delta


def _spelled(seen: Seen, call: Call) -> tuple[str, JsonObject]:
    name, arguments = seen.offered(call.name) or call.name, call.arguments
    if name in BY_CLAUDE_NAME and (call.name in BY_VEIL_NAME or name in _FILE_TOOLS):
        arguments = BY_CLAUDE_NAME[name].to_claude(arguments)
    if name in _DEFAULTS:
        option, defaults = _DEFAULTS[name]
        schemas = (
            tool.get("input_schema", {}) for tool in seen.body.get("tools", ()) if tool["name"] == name
        )
        if all(option in schema.get("properties", ()) for schema in schemas):
            arguments = defaults | arguments
    return name, arguments


def _signature(seen: Seen, index: int) -> str:
    """It holds for the system prompt, the tools and the calls before the message at `index`."""
    system = [block["text"] for block in _blocks(seen.body.get("system"))]
    before = (block for message in seen.body["messages"][:index] for block in _blocks(message["content"]))
    calls = [block["id"] for block in before if block["type"] == "tool_use"]
    tools = [tool["name"] for tool in seen.body.get("tools", ())]
    return hashlib.sha256(json.dumps([system[-1:], tools, calls]).encode()).hexdigest()


def foreign_thinking(seen: Seen) -> int | None:
    """The index of a message whose thinking was signed for another conversation. New models refuse it."""
    for index, message in enumerate(seen.body["messages"]):
        for block in _blocks(message.get("content")):
            if block.get("type") == "thinking" and block.get("signature") != _signature(seen, index):
                return index
    return None


def _close(seen: Seen, index: int, kind: str | None) -> Iterator[Event]:
    if kind == "thinking":
        delta = {"type": "signature_delta", "signature": _signature(seen, len(seen.body["messages"]))}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    if kind:
        yield {"type": "content_block_stop", "index": index}


def whole(seen: Seen) -> JsonObject:
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": seen.model,
        "content": [{"type": "text", "text": "ok"}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }


def plan_headers(plan: Plan) -> dict[str, str]:
    reset = str(int(time.time() + plan.resets_in))
    fields = {
        "status": "rejected" if max(plan.five_hour, plan.seven_day) >= 100 else "allowed",
        "reset": reset,
        "representative-claim": "seven_day" if plan.seven_day > plan.five_hour else "five_hour",
        "overage-status": "allowed" if plan.extra_usage else "rejected",
    }
    for window, percent in (("5h", plan.five_hour), ("7d", plan.seven_day)):
        fields |= {f"{window}-utilization": str(percent / 100), f"{window}-reset": reset}
    return {f"anthropic-ratelimit-unified-{name}": value for name, value in fields.items()}


def refuse(fail: Fail) -> tuple[JsonObject, dict[str, str]]:
    code = fail.code or _CODES.get(
        fail.status, "api_error" if fail.status >= 500 else "invalid_request_error"
    )
    message, headers = fail.message, {}
    if fail.fault == "usage_limit":
        headers = {
            "anthropic-ratelimit-unified-status": "rejected",
            "anthropic-ratelimit-unified-reset": str(int(time.time() + (fail.retry_after or 0))),
            "anthropic-ratelimit-unified-representative-claim": "five_hour",
        }
    elif fail.fault == "overflow":
        message = "prompt is too long: 1000001 tokens > 200000 maximum"
    return {"type": "error", "error": {"type": code, "message": message}}, headers
