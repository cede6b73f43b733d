"""OpenAI's Responses format, which Codex and the `openai` engine speak."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from veil.core.messages import JsonObject
from veil.testing import chat_completions
from veil.testing.actions import Action, Call, End, Event, Fail, Pause, Plan, Say, Think
from veil.testing.seen import Item, Offer, Seen, add_call, add_image

_MAX_ID = 64
_REMINDERS = (
    "<environment_context>",
    "<turn_aborted>",
    "# AGENTS.md instructions",
)
_INCOMPLETE = {"length": "max_output_tokens", "refusal": "content_filter"}


def read(seen: Seen) -> None:
    body = seen.body
    _read_tools(seen, body.get("tools") or ())
    seen.system = body.get("instructions") or ""
    seen.effort = (body.get("reasoning") or {}).get("effort")
    seen.output_schema = ((body.get("text") or {}).get("format") or {}).get("schema")
    for item in body["input"]:
        match item.get("type", "message"):
            case "additional_tools":
                _read_tools(seen, item["tools"])
            case "message":
                _read_message(seen, item["role"], _text(seen, item["content"]))
            case "reasoning":
                if not item.get("encrypted_content"):
                    seen.flaws.append("a reasoning item has no encrypted content")
                seen.items.append(Item("reasoning", _text(seen, item["summary"])))
            case "function_call":
                name = _veil_name(item["name"], item.get("namespace"))
                add_call(seen, item["call_id"], name, item["arguments"])
                if name == "bash" and (call := seen.items[-1].call):
                    call.arguments = _renamed(call.arguments, "cmd", "command")
            case "custom_tool_call":
                add_call(seen, item["call_id"], item["name"], {"input": item["input"]})
            case "function_call_output" | "custom_tool_call_output":
                seen.items.append(Item("result", _text(seen, item["output"]), item["call_id"]))
        if len(item.get("call_id", "")) > _MAX_ID:
            seen.flaws.append(f"tool call id {item['call_id']} is longer than {_MAX_ID} characters")


def _read_tools(seen: Seen, tools: Sequence[JsonObject], namespace: str | None = None) -> None:
    for tool in tools:
        name: str = tool.get("name") or tool["type"]
        if tool["type"] == "namespace":
            _read_tools(seen, tool["tools"], name)
        elif name not in seen.offers or (namespace or "").endswith("veil"):
            seen.offers[_veil_name(name, namespace)] = Offer(name, namespace, tool["type"] == "custom")


def _veil_name(name: str, namespace: str | None) -> str:
    """The Codex engine offers `bash` as `exec_command`, and puts a prefix on names that are taken."""
    if (namespace, name) == ("veil", "exec_command"):
        return "bash"
    return name.removeprefix("veil_") if name.startswith(("veil_mcp__", "veil_exec_command")) else name


def _renamed(arguments: JsonObject, old: str, new: str) -> JsonObject:
    return {new if name == old else name: value for name, value in arguments.items()}


def _read_message(seen: Seen, role: str, text: str) -> None:
    if role == "assistant":
        seen.items.append(Item("assistant", text))
    elif text.startswith(_REMINDERS):
        seen.items.append(Item("reminder", text))
    elif role in ("system", "developer"):
        seen.system += f"\n\n{text}" if seen.system else text
    elif text:
        seen.items.append(Item("user", text))


def _text(seen: Seen, content: Any) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part["type"] == "input_image":
            add_image(seen, part["image_url"])
    return "\n\n".join(part["text"] for part in content if "text" in part)


def write(seen: Seen, actions: Sequence[Action], end: End) -> Iterator[Event]:
    response: JsonObject = {"id": f"resp_{secrets.token_hex(12)}"}
    yield {"type": "response.created", "response": response}
    run: list[Say | Think] = []
    id = ""
    for action in actions:
        if run and isinstance(action, Say | Think | Call) and type(action) is not type(run[0]):
            yield _done(_spoken(id, run))
            run = []
        match action:
            case Say() | Think():
                if not run:
                    id = secrets.token_hex(12)
                    yield {"type": "response.output_item.added", "item": _spoken(id, [type(action)("")])}
                run.append(action)
                kind = "output_text" if isinstance(action, Say) else "reasoning_summary_text"
                yield {"type": f"response.{kind}.delta", "delta": action.text, "summary_index": 0}
            case Call():
                yield _done(_call(seen, action))
            case Fail(fault="error_event" | "overflow"):
                error = refuse(action)[0]["error"]
                yield {"type": "response.failed", "response": response | {"error": error}}
                return
            case Pause() | Fail():
                yield action
    if run:
        yield _done(_spoken(id, run))
    yield _ending(response, end)


def _done(item: JsonObject) -> JsonObject:
    return {"type": "response.output_item.done", "item": item}


def _spoken(id: str, run: Sequence[Say | Think]) -> JsonObject:
    text = "".join(action.text for action in run)
    if isinstance(run[0], Think):
        summary = [{"type": "summary_text", "text": text}] if text else []
        return {
            "type": "reasoning",
            "id": f"rs_{id}",
            "summary": summary,
            "encrypted_content": "c2NyaXB0ZWQ=",
        }
    content = [{"type": "output_text", "text": text}] if text else []
    return {"type": "message", "role": "assistant", "id": f"msg_{id}", "content": content}


def _ending(response: JsonObject, end: End) -> JsonObject:
    usage = {
        "input_tokens": end.input_tokens,
        "input_tokens_details": {
            "cached_tokens": end.cached_tokens,
            "cache_write_tokens": end.cache_write_tokens,
        },
        "output_tokens": end.output_tokens,
        "total_tokens": (end.input_tokens or 0) + end.output_tokens,
    }
    if end.reason == "done":
        return {"type": "response.completed", "response": response | {"usage": usage}}
    details = {"usage": usage, "incomplete_details": {"reason": _INCOMPLETE[end.reason]}}
    return {"type": "response.incomplete", "response": response | details}


def _call(seen: Seen, call: Call) -> JsonObject:
    id = call.id or f"call_{secrets.token_hex(8)}"
    if call.name not in seen.offers and seen.offers.keys() & {"apply_patch", "exec"}:
        call = _as_patch(call)
    if call.name == "bash" and call.name not in seen.offers and seen.offers.keys() & {"exec_command", "exec"}:
        call = Call("exec_command", cmd=call.arguments["command"])  # in Codex's own UI
    if (
        call.name in ("apply_patch", "exec_command")
        and call.name not in seen.offers
        and "exec" in seen.offers
    ):
        # A code-mode model reaches Codex's own tools only from JavaScript.
        given = call.arguments["input"] if call.name == "apply_patch" else call.arguments
        call = Call("exec", input=f"text(await tools.{call.name}({json.dumps(given)}))")
    offer = seen.offers.get(call.name, Offer(call.name, freeform=call.name == "apply_patch"))
    item = {"call_id": id, "name": offer.name} | ({"namespace": offer.namespace} if offer.namespace else {})
    if offer.freeform:
        return item | {"type": "custom_tool_call", "input": call.arguments["input"]}
    renamed = offer.name != call.name == "bash"
    arguments = _renamed(call.arguments, "command", "cmd") if renamed else call.arguments
    return item | {"type": "function_call", "arguments": json.dumps(arguments)}


def _as_patch(call: Call) -> Call:
    """The patch that does the work of a file tool. Unlike `edit_file`, a patch matches whole lines only."""

    def lines(sign: str, key: str) -> list[str]:
        return [sign + line for line in call.arguments[key].splitlines()]

    if call.name == "write_file":
        return Call.patch(f"*** Add File: {call.arguments['path']}", *lines("+", "content"))
    if call.name == "edit_file":
        header = f"*** Update File: {call.arguments['path']}"
        return Call.patch(header, "@@", *lines("-", "old_string"), *lines("+", "new_string"))
    return call


def whole(seen: Seen) -> JsonObject:
    return {
        "id": "resp_0",
        "object": "response",
        "status": "completed",
        "output": [_spoken("0", [Say("ok")])],
    }


def plan_headers(plan: Plan) -> dict[str, str]:
    fields = {"credits-has-credits": str(plan.extra_usage).lower(), "credits-unlimited": "false"}
    for window, minutes, percent in (("primary", 300, plan.five_hour), ("secondary", 10_080, plan.seven_day)):
        fields |= {
            f"{window}-used-percent": str(percent),
            f"{window}-window-minutes": str(minutes),
            f"{window}-reset-at": str(int(time.time() + plan.resets_in)),
        }
    return {f"x-codex-{name}": value for name, value in fields.items()}


def refuse(fail: Fail) -> tuple[JsonObject, dict[str, str]]:
    if fail.fault != "usage_limit":
        return chat_completions.refuse(fail)
    resets_at = int(time.time() + (fail.retry_after or 0))
    error = {"type": "usage_limit_reached", "message": fail.message, "plan_type": "plus"}
    headers = {
        "x-codex-primary-used-percent": "100",
        "x-codex-primary-window-minutes": "300",
        "x-codex-primary-reset-at": str(resets_at),
    }
    return {"error": error | {"resets_at": resets_at}}, headers
