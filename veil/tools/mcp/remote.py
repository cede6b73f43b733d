"""A server's tool as one of Veil's: its name, its schema and its results."""

import json
import re
from base64 import b64decode
from collections.abc import Awaitable, Callable, Container
from hashlib import sha256

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from mcp import types
from referencing import Registry

from veil.core.errors import ToolError
from veil.core.messages import Image, JsonObject
from veil.core.tools import Output, ToolContext, ToolSpec
from veil.tools import images
from veil.tools.function import NAME_LENGTH

DESCRIPTION_CHARACTERS = 4000
IMAGES = 8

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


class RemoteTool:
    def __init__(
        self,
        name: str,
        listed: types.Tool,
        call: Callable[[str, JsonObject], Awaitable[types.CallToolResult]],
    ) -> None:
        self.listed, self._call = listed, call
        description = (listed.description or listed.title or listed.name)[:DESCRIPTION_CHARACTERS]
        self.spec = ToolSpec(name, description, offered_schema(listed.input_schema), "unknown")

    def validate(self, arguments: JsonObject) -> JsonObject:
        schema = self.listed.input_schema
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
        result = await self._call(self.listed.name, arguments)
        parts = [_part(block) for block in result.content]
        texts = [part for part in parts if isinstance(part, str)]
        pictures = [part for part in parts if isinstance(part, Image)]
        if not texts and result.structured_content is not None:
            texts.append(json.dumps(result.structured_content, ensure_ascii=False))
        if len(pictures) > IMAGES:
            texts.append(f"[Only {IMAGES} of {len(pictures)} images are shown.]")
        text = "\n".join(texts) or ("[An image]" if pictures else "[No output]")
        return Output(text, result.is_error, tuple(pictures[:IMAGES]))


def _part(block: types.ContentBlock) -> str | Image:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent():
            try:
                return images.encode(b64decode(block.data))
            except (ToolError, ValueError) as error:
                return f"[An image was left out. {error}]"
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[{resource.uri}]\n{resource.text}"
        case types.EmbeddedResource():
            return f"[{block.resource.uri} is binary and was left out.]"
        case types.ResourceLink():
            return f"[A link to {block.uri}: {block.description or block.name}]"
        case _:
            return f"[Content of type {block.type} was left out.]"
