"""The user's own Codex sessions, read through the app-server for `veil sessions import`."""

import json
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import Any

from veil.core.engine import ForeignSession
from veil.core.errors import NotFound
from veil.core.messages import Image, JsonObject, Message, Reasoning, Text, ToolCall, ToolResult
from veil_engines.codex import items, lockdown, patches
from veil_engines.codex.rpc import AppServerConnection, RequestRefused


async def list_all(rpc: AppServerConnection) -> list[ForeignSession]:
    """Newest first. Veil's own threads are left out."""
    kinds = ["cli", "vscode", "exec", "appServer"]
    return [
        ForeignSession(
            thread["id"], thread.get("name") or thread["preview"], thread.get("cwd"), thread["updatedAt"]
        )
        async for thread in _pages(
            rpc, "thread/list", modelProviders=[], sourceKinds=kinds, sortKey="updated_at"
        )
        if thread["modelProvider"] != lockdown.PROVIDER
    ]


async def read(rpc: AppServerConnection, thread_id: str, provider: str) -> list[Message]:
    pages = _pages(rpc, "thread/turns/list", threadId=thread_id, itemsView="full", sortDirection="asc")
    try:
        turns = [turn async for turn in pages]
    except RequestRefused as error:
        raise NotFound(f"There is no Codex session {thread_id} to import. {error}") from None
    return [
        replace(
            message,
            provider=provider if message.role == "assistant" else None,
            created_at=turn.get("startedAt") or 0,
        )
        for turn in turns
        for item in turn["items"]
        for message in _messages(item)
    ]


async def _pages(rpc: AppServerConnection, method: str, **params: Any) -> AsyncIterator[JsonObject]:
    cursor = None
    while True:
        page = await rpc.request(method, cursor=cursor, limit=50, **params)
        for entry in page["data"]:
            yield entry
        if not (cursor := page.get("nextCursor")):
            return


def _messages(item: JsonObject) -> Iterator[Message]:
    match item:
        case {"type": "userMessage", "content": content} if content:
            yield Message("user", tuple(map(_user_part, content)))
        case {"type": "agentMessage" | "plan", "text": text} if text:
            yield Message("assistant", (Text(text),))
        case {"type": "reasoning", "summary": summary} if summary:
            yield Message("assistant", (Reasoning("\n\n".join(summary)),))
        case _:
            failed = item.get("status", "completed") != "completed"
            for call, text in _calls(item):
                yield Message("assistant", (call,))
                yield Message("tool", (ToolResult(call.id, text, is_error=failed),))


def _calls(item: JsonObject) -> Iterator[tuple[ToolCall, str]]:
    call_id = item["id"]
    match item:
        case {"type": "commandExecution", "command": command}:
            yield ToolCall(call_id, "bash", {"command": command}), item.get("aggregatedOutput") or ""
        case {"type": "fileChange", "changes": files, "status": status} if files:
            for change in patches.past_changes(call_id, files):
                yield change.call, change.outcome if status == "completed" else f"The patch was {status}."
        case {"type": "mcpToolCall", "server": server, "tool": tool, "arguments": arguments}:
            call = items.tool_call(call_id, f"mcp__{server}__{tool}", arguments or {})
            content = (item.get("result") or {}).get("content")
            yield call, _text(content) or (item.get("error") or {}).get("message", "")
        case {"type": "dynamicToolCall", "tool": tool, "arguments": arguments}:
            yield items.tool_call(call_id, tool, arguments), _text(item.get("contentItems"))
        case {"type": "webSearch", "query": query}:
            results = (
                json.dumps(item["results"]) if item.get("results") else "Codex did not keep the results."
            )
            yield ToolCall(call_id, "web_search", {"query": query}), results
        case {"type": "imageView", "path": path}:
            yield ToolCall(call_id, "read_file", {"path": path}), "Codex did not keep the image."


def _user_part(part: JsonObject) -> Text | Image:
    match part:
        case {"text": str(text)}:
            return Text(text)
        case {"type": "image", "url": str(url)} if url.startswith("data:"):
            media_type, _, data = url.removeprefix("data:").partition(";base64,")
            return Image(media_type, data)
    return Text(f"[{part['type']}: {part.get('path') or part.get('name') or 'not kept by Codex'}]")


def _text(content: list[JsonObject] | None) -> str:
    return "\n".join(part.get("text") or f"[{part.get('type')}]" for part in content or ())
