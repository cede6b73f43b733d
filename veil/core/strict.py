"""OpenAI's strict form of a JSON Schema: every object is closed and requires all its properties."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from veil.core.errors import UsageError
from veil.core.messages import JsonObject

__all__ = ["StrictSchemaError", "check_strict", "to_strict"]

MAX_DEPTH = 64
"""Subschemas within subschemas."""

_Path = tuple[str | int, ...]

# The subschema positions of draft 2020-12, and the older spellings that are still about.
_DIRECT = (
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions", "dependencies")
# With one of these, adding "null" to `type` would not admit null, or would admit it elsewhere too.
_ENTANGLED = (
    *("const", "allOf", "anyOf", "oneOf", "not", "if"),
    *("$ref", "$dynamicRef", "$id", "$anchor", "$dynamicAnchor"),
)


class StrictSchemaError(UsageError, ValueError):
    """A schema is not in strict form, or cannot be put into it."""

    def __init__(self, path: _Path, problem: str) -> None:
        steps = (f".{p}" if str(p).lstrip("$").isidentifier() else f"[{json.dumps(p)}]" for p in path)
        self.path = "$" + "".join(steps)
        """The JSON path of the offending subschema, such as `$.properties.tags.items`."""
        super().__init__(f"{self.path}: {problem}")


def check_strict(schema: JsonObject) -> None:
    """Raise `StrictSchemaError` for the first object that is not strict. Never changes the schema."""
    for path, node in subschemas(schema):
        if not is_object(node):
            continue
        optional = _optional(path, node)
        if node.get("additionalProperties") is not False:
            raise StrictSchemaError(path, 'strict form needs "additionalProperties": false.')
        if optional:
            raise StrictSchemaError(path, f'strict form needs every property in "required": add {optional}.')


def to_strict(schema: JsonObject) -> JsonObject:
    """A strict copy, in which each optional property is required and nullable.

    Raises `StrictSchemaError` on an explicitly open `additionalProperties` or a malformed `required`.
    """
    for _ in subschemas(schema):  # refuses a cycle or too deep a schema before it is copied
        pass
    # Unlike deepcopy, this parts a subschema that is used in two places, only one of them optional.
    strict: JsonObject = json.loads(json.dumps(schema))
    nodes = dict(subschemas(strict))
    references = list(_references(nodes))
    targets = {target for _, _, target in references}
    wrapped = set()
    for path, node in nodes.items():
        if not is_object(node):
            continue
        if node.setdefault("additionalProperties", False) is not False:
            raise StrictSchemaError(
                path, '"additionalProperties" is open, and closing it would change the schema\'s meaning.'
            )
        optional = _optional(path, node)
        properties = node.setdefault("properties", {})
        node["required"] = [*node.get("required", ()), *optional]
        for name in optional:
            place = (*map(str, path), "properties", name)
            if place in targets or not _admit_null(properties[name]):
                properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
                wrapped.add(place)
    for node, start, target in references:
        if any(target[: end + 1] in wrapped for end in range(start, len(target))):
            node["$ref"] = _pointer(target, start, wrapped)
    return strict


def subschemas(schema: Any, path: _Path = (), depth: int = 0) -> Iterator[tuple[_Path, JsonObject]]:
    """The schema and each one inside it, parents first. Data such as `default` and `enum` is not entered."""
    if not isinstance(schema, dict):
        return
    if depth > MAX_DEPTH:
        raise StrictSchemaError(path[:6], f"the schema is nested more than {MAX_DEPTH} levels deep.")
    yield path, schema
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            for name, inner in value.items():
                yield from subschemas(inner, (*path, keyword, name), depth + 1)
        elif keyword in _DIRECT and isinstance(value, list):
            for index, inner in enumerate(value):
                yield from subschemas(inner, (*path, keyword, index), depth + 1)
        elif keyword in _DIRECT:
            yield from subschemas(value, (*path, keyword), depth + 1)


def is_object(node: JsonObject) -> bool:
    if "type" not in node:
        return "properties" in node or "additionalProperties" in node
    return "object" in _types(node)


def _types(node: JsonObject) -> list[Any]:
    return node["type"] if isinstance(node["type"], list) else [node["type"]]


def _optional(path: _Path, node: JsonObject) -> list[str]:
    properties, required = node.get("properties", {}), node.get("required", [])
    if not isinstance(properties, dict):
        raise StrictSchemaError(path, '"properties" must be an object.')
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        raise StrictSchemaError(path, '"required" must be a list of property names.')
    names = set(required)
    if len(names) < len(required):
        raise StrictSchemaError(path, '"required" names a property twice.')
    if unknown := [name for name in required if name not in properties]:
        raise StrictSchemaError(path, f'"required" names {unknown}, which "properties" lacks.')
    return [name for name in properties if name not in names]


def _admit_null(node: Any) -> bool:
    """Make a plain schema nullable in place. False if it is not plain."""
    if not isinstance(node, dict):
        return False
    entangled = [keyword for keyword in _ENTANGLED if keyword in node]
    if entangled == ["anyOf"] and not node.keys() & {"type", "enum"}:
        return isinstance(node["anyOf"], list) and {"type": "null"} in node["anyOf"]
    if entangled or "type" not in node:
        return False
    if "null" not in _types(node):
        node["type"] = [*_types(node), "null"]
    if isinstance(node.get("enum"), list) and None not in node["enum"]:
        node["enum"].append(None)
    return True


def _references(nodes: dict[_Path, JsonObject]) -> Iterator[tuple[JsonObject, int, tuple[str, ...]]]:
    """Each node with a `$ref` that is a pointer, the length of the path to its base, and its target."""
    for path, node in nodes.items():
        reference = node.get("$ref")
        if isinstance(reference, str) and reference.startswith("#/"):
            start = max((n for n in range(len(path) + 1) if "$id" in nodes.get(path[:n], ())), default=0)
            steps = (step.replace("~1", "/").replace("~0", "~") for step in unquote(reference[2:]).split("/"))
            yield node, start, (*map(str, path[:start]), *steps)


def _pointer(target: tuple[str, ...], start: int, wrapped: set[tuple[str, ...]]) -> str:
    """The pointer to `target`, now that the `wrapped` schemas have each moved into an `anyOf`."""
    pointer = "#"
    for end in range(start, len(target)):
        pointer += "/" + quote(target[end].replace("~", "~0").replace("/", "~1"), safe="$")
        if target[: end + 1] in wrapped:
            pointer += "/anyOf/0"
    return pointer
