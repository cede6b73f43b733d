"""Veil's tools as an MCP server, for a CLI that has no other way to take them. Slow to import."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from mcp import types
from mcp.server import Server

from veil.core.messages import JsonObject, ToolResult
from veil.core.tools import ToolSpec

Caller = Callable[[types.CallToolRequestParams], Awaitable[ToolResult]]


def create(name: str, tools: Sequence[ToolSpec], call: Caller, meta: JsonObject | None = None) -> Server[Any]:
    """It validates nothing: that is the gate's job. `meta` is given with each tool."""
    listing = [
        {
            "name": spec.name,
            "description": spec.description,
            "inputSchema": spec.parameters,
            "annotations": {"readOnlyHint": spec.parallel},
            "_meta": meta,
        }
        for spec in tools
    ]

    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult.model_validate({"tools": listing})

    async def call_tool(context: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        result = await call(params)
        text = [types.TextContent(text=result.text)] if result.text else []
        images = [types.ImageContent(data=image.data, mime_type=image.media_type) for image in result.images]
        return types.CallToolResult(content=[*text, *images], is_error=result.is_error)

    return Server(name, on_list_tools=list_tools, on_call_tool=call_tool)
