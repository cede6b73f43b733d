"""What a server offers, as Veil's tools: each of its own, and two for its resources."""

import re
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from mcp import Client, types
from mcp.shared.dispatcher import ProgressFnT
from referencing import Registry

from veil.core.errors import ToolError
from veil.core.messages import JsonObject
from veil.core.tools import Output, ToolContext, ToolSpec
from veil.core.wording import one_line
from veil.tools.function import NAME_LENGTH
from veil.tools.mcp.content import render

DESCRIPTION_CHARACTERS = 4000

Exchange = Callable[[Client, ProgressFnT], Awaitable[Output]]
"""One request to a server, and the reading of its result."""
Send = Callable[[Exchange, ToolContext], Awaitable[Output]]

_COMBINATORS = ("anyOf", "oneOf", "allOf")
_REFUSED_AT_THE_TOP = (*_COMBINATORS, "not", "enum", "const", "$schema")


def tool_name(server: str, tool: str, taken: Container[str] = ()) -> str:
    """`mcp__server__tool` in what every provider takes. A digest tells apart names that would be alike."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", f"mcp__{server}__{tool}")
    if len(name) <= NAME_LENGTH and name not in taken:
        return name
    return f"{name[: NAME_LENGTH - 9]}_{sha256(ascii((server, tool)).encode()).hexdigest()[:8]}"


def offered_schema(schema: JsonObject) -> JsonObject:
    """A plain object at the top, as providers demand. Arguments are still checked against the original."""
    branches = [each for key in _COMBINATORS if isinstance(schema.get(key), list) for each in schema[key]]
    properties: JsonObject = {}
    for part in (*branches, schema):
        if isinstance(part, dict) and isinstance(part.get("properties"), dict):
            properties |= part["properties"]
    kept = {key: value for key, value in schema.items() if key not in _REFUSED_AT_THE_TOP}
    return kept | {"type": "object", "properties": properties}


@dataclass(frozen=True)
class ListedTool:
    """A tool as it is listed, and how to run it."""

    listed: types.Tool
    run: Callable[[Client, str, JsonObject, ProgressFnT], Awaitable[Output]]


class McpTool:
    def __init__(self, name: str, offer: ListedTool, folders: tuple[str, ...], send: Send) -> None:
        self.offer, self._send, listed = offer, send, offer.listed
        self.spec = ToolSpec(
            name,
            (listed.description or listed.title or listed.name)[:DESCRIPTION_CHARACTERS],
            offered_schema(listed.input_schema),
            "unknown",
            parallel=offer in RESOURCE_TOOLS,
            folders=folders,
            claims_read_only=bool(listed.annotations and listed.annotations.read_only_hint),
        )

    def validate(self, arguments: JsonObject) -> JsonObject:
        schema = self.offer.listed.input_schema
        try:
            # With an empty registry, a $ref to a URL is not fetched.
            validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
            fault = best_match(validator.iter_errors(arguments))
        except Exception:  # noqa: BLE001 (a schema can be wrong in any way; its server then judges the call)
            return arguments
        if fault:
            raise ToolError(
                f"Wrong arguments for {self.spec.name}. {fault.json_path}: {fault.message[:1000]}."
            )
        return arguments

    async def preview(self, arguments: JsonObject, context: ToolContext) -> str | None:
        return None

    async def run(self, arguments: JsonObject, context: ToolContext) -> Output:
        run, name = self.offer.run, self.offer.listed.name
        return await self._send(lambda client, progress: run(client, name, arguments, progress), context)


async def call_tool(client: Client, name: str, arguments: JsonObject, progress: ProgressFnT) -> Output:
    result = await client.call_tool(name, arguments, progress_callback=progress)
    return await render(result.content, result.structured_content, result.is_error)


async def _list_resources(client: Client, _: str, arguments: JsonObject, progress: ProgressFnT) -> Output:
    found: list[tuple[str, types.Resource | types.ResourceTemplate]]
    if arguments.get("templates"):
        templates = await client.list_resource_templates(cursor=arguments.get("cursor") or None)
        found = [(each.uri_template, each) for each in templates.resource_templates]
        cursor = templates.next_cursor
    else:
        page = await client.list_resources(cursor=arguments.get("cursor") or None)
        found, cursor = [(each.uri, each) for each in page.resources], page.next_cursor
    lines = [f"{uri} ({each.name}) {one_line(each.description or '', 300)}".strip() for uri, each in found]
    if cursor:
        lines.append(f"[There are more. Pass this cursor: {cursor}]")
    return Output("\n".join(lines) or "There are none.")


async def _read_resource(client: Client, _: str, arguments: JsonObject, progress: ProgressFnT) -> Output:
    result = await client.read_resource(arguments["uri"])
    return await render([types.EmbeddedResource(resource=each) for each in result.contents])


def _reader(name: str, description: str, required: list[str], **properties: Any) -> types.Tool:
    schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    hints = types.ToolAnnotations(read_only_hint=True)
    return types.Tool(name=name, description=description, input_schema=schema, annotations=hints)


RESOURCE_TOOLS = (
    ListedTool(
        _reader(
            "list_resources",
            "List the documents and data that this MCP server has, each with its URI.",
            [],
            templates={"type": "boolean", "description": "List URI templates to fill in, instead."},
            cursor={"type": "string", "description": "From the page before."},
        ),
        _list_resources,
    ),
    ListedTool(
        _reader("read_resource", "Read one of this MCP server's resources.", ["uri"], uri={"type": "string"}),
        _read_resource,
    ),
)
"""They are named like the server's own tools, so the rules and patterns for a server cover them."""
