"""Answers that must match a user's JSON Schema."""

import copy
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from veil.core.errors import UsageError
from veil.core.messages import JsonObject
from veil.core.strict import StrictSchemaError, is_object, subschemas, to_strict

if TYPE_CHECKING:
    from jsonschema import ValidationError

MAX_SCHEMA_BYTES = 256 << 10
MAX_CANDIDATES = 100
"""JSON values that are looked at in one reply."""

# What OpenAI's strict mode accepts. A schema with anything else is enforced by Veil alone.
_PORTABLE = frozenset(
    {
        *("type", "title", "description", "enum", "const", "anyOf", "$ref", "$defs", "definitions"),
        *("properties", "required", "additionalProperties", "items", "minItems", "maxItems", "pattern"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    }
)
# These can be left out of the strict form without ruling out any valid answer.
_DISPENSABLE = frozenset(
    {
        *("$schema", "$comment", "default", "examples", "deprecated", "readOnly", "writeOnly", "format"),
        *("minLength", "maxLength", "uniqueItems"),
    }
)
_FORCED_NULL = "forcedNull"
_FENCED = re.compile(r"^[ \t]*```[\w-]*[ \t]*\r?\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE)
_OPENING = re.compile(r"""\{\s*(?:["']|\w+\s*:)|\[\s*(?:["{\[]|(?:-?\d[\d.eE+]*|true|false|null)\s*[,\]])""")


class OutputSchema:
    """Reads replies against one schema. Raises `UsageError` if the schema is wrong."""

    def __init__(self, schema: JsonObject) -> None:
        self._validator = _validator(schema)
        self.strict = _strict(schema)
        """The schema for an engine to enforce, or None where strict form cannot express it."""

    def read(self, text: str) -> Any:
        """The validated value in a reply. Raises `ValueError` with words for the model."""
        try:
            checked = [self._check(value) for value in _candidates(text)]
        except RecursionError:
            raise ValueError("The JSON is nested too deeply. Reply with a flatter value.") from None
        valid = [value for value, problems in checked if not problems]
        if any(value != valid[0] for value in valid):
            raise ValueError("The reply holds several JSON values. Reply with exactly one.")
        if not valid:
            raise ValueError("\n".join(["The JSON does not match the schema:", *checked[-1][1]]))
        return valid[0]

    def _check(self, value: Any) -> tuple[Any, list[str]]:
        """The value less its forced nulls, and what is still wrong with it."""
        from jsonschema.exceptions import best_match

        for *parents, name in _forced_nulls(self._validator.iter_errors(value))[0]:
            owner = value
            for step in parents:
                owner = owner[step]
            owner.pop(name, None)
        errors = (best_match([error]) for error in islice(self._validator.iter_errors(value), 10))
        return value, [f"- {error.json_path}: {_shorten(error.message)}" for error in errors]


def _shorten(message: str) -> str:
    # The message starts with the offending value and ends with the reason.
    return message if len(message) <= 300 else f"{message[:100]} … {message[-200:]}"


def _validator(schema: JsonObject) -> Any:
    from jsonschema import ValidationError, validators
    from referencing import Registry

    draft = _checked_draft(schema)

    def properties(validator: Any, declared: JsonObject, value: Any, node: JsonObject) -> Iterator[Any]:
        for error in draft.VALIDATORS["properties"](validator, declared, value, node):
            name = error.path[0] if error.path else None
            if name is not None and value[name] is None and name not in node.get("required", ()):
                yield ValidationError("must be left out, not null", validator=_FORCED_NULL, path=[name])
            else:
                yield error

    # Given an empty registry, jsonschema fetches nothing. With `$schema` left in, it would go back to
    # its own class at each reference to the root.
    validator = validators.extend(draft, {"properties": properties})(  # type: ignore[no-untyped-call]
        {key: value for key, value in schema.items() if key != "$schema"}, registry=Registry()
    )
    try:
        list(validator.iter_errors({}))
    except RecursionError:
        raise UsageError("The output schema has a $ref that leads back to itself with no end.") from None
    return validator


def _checked_draft(schema: JsonObject) -> Any:
    """The validator class of the schema's draft, once the schema is known to be right."""
    from jsonschema import Draft202012Validator, SchemaError, validators

    if not isinstance(schema, dict):
        raise UsageError('The output schema must be a JSON object, such as {"type": "object"}.')
    try:
        if len(json.dumps(schema)) > MAX_SCHEMA_BYTES:
            raise UsageError(f"The output schema is larger than the limit of {MAX_SCHEMA_BYTES >> 10} KiB.")
        list(subschemas(schema))
        Draft202012Validator.check_schema({"$schema": schema.get("$schema", "")})
        draft: Any = validators.validator_for(schema, Draft202012Validator)
        draft.check_schema(schema)
        _check_references(schema, draft)
    except SchemaError as error:
        problem = _shorten(error.message)
        raise UsageError(f"The output schema is wrong at {error.json_path}: {problem}") from None
    except RecursionError:
        raise UsageError("The output schema is nested too deeply.") from None
    return draft


def _check_references(schema: JsonObject, draft: Any) -> None:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import specification_with

    specification = specification_with(draft.META_SCHEMA["$schema"])
    root = specification.create_resource(schema)
    pending = [(root, Registry[Any]().resolver_with_root(root))]
    seen = {id(node) for _, node in subschemas(schema)}
    while pending:
        resource, resolver = pending.pop()
        node = resource.contents if isinstance(resource.contents, dict) else {}
        for reference in (node[keyword] for keyword in ("$ref", "$dynamicRef") if keyword in node):
            try:
                target = resolver.lookup(reference)
            except (Unresolvable, ValueError, TypeError, AttributeError):
                target = None
            if target is None or not isinstance(target.contents, dict | bool):
                raise UsageError(
                    f"The output schema refers to {reference!r}, which is no schema inside it. "
                    "Veil fetches nothing: put what it names under $defs."
                )
            # Under a key that is no keyword, as with OpenAPI's `components`, nothing has checked it yet.
            if isinstance(target.contents, dict) and id(target.contents) not in seen:
                seen.add(id(target.contents))
                draft.check_schema(target.contents)
                pending.append((specification.create_resource(target.contents), target.resolver))
        pending += [(inner, resolver.in_subresource(inner)) for inner in resource.subresources()]


def _strict(schema: JsonObject) -> JsonObject | None:
    schema = copy.deepcopy(schema)
    schema.pop("$id", None)
    if schema.get("type") != "object" or "anyOf" in schema:
        return None
    for _, node in subschemas(schema):
        for keyword in node.keys() & _DISPENSABLE:
            del node[keyword]
        if "$ref" in node:  # strict mode allows nothing beside a reference
            node.pop("title", None)
            node.pop("description", None)
        if not _expressible(node):
            return None
    try:
        return to_strict(schema)
    except StrictSchemaError:
        return None


def _expressible(node: JsonObject) -> bool:
    if node.keys() - _PORTABLE or not node.keys() & {"type", "anyOf", "$ref"}:
        return False
    if "$ref" in node:
        return len(node) == 1 and re.fullmatch(r"#(/(\$defs|definitions)/[^/]+)?", node["$ref"]) is not None
    if "array" in node.get("type", ()) and not isinstance(node.get("items"), dict):
        return False
    if not is_object(node):
        return True
    # Closing an object that declares no properties would leave the model nothing to say.
    declared = node.get("properties", {}).values()
    return bool(declared) and "anyOf" not in node and all(isinstance(inner, dict) for inner in declared)


def _forced_nulls(errors: Iterable["ValidationError"]) -> tuple[list[tuple[Any, ...]], bool]:
    """The paths of the nulls that stand for "left out", and whether nothing else is wrong."""
    paths: list[tuple[Any, ...]] = []
    only = True
    for error in errors:
        if error.validator == _FORCED_NULL:
            paths.append(tuple(error.absolute_path))
            continue
        branches = defaultdict(list)
        for inner in error.context or ():
            branches[tuple(inner.relative_schema_path)[:1]].append(inner)
        fitting = next((found for found, fits in map(_forced_nulls, branches.values()) if fits), None)
        paths += fitting or ()
        only = only and fitting is not None
    return paths, only


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a JSON number")
    return number


def _candidates(text: str) -> list[Any]:
    """The reply if it is JSON, else its code blocks that are, else the objects and arrays in its prose."""
    decoder = json.JSONDecoder(parse_constant=_finite, parse_float=_finite)
    values = []
    for blocks in ([text], _FENCED.findall(text)[:MAX_CANDIDATES]):
        for block in blocks:
            try:
                values.append(decoder.decode(block))
            except ValueError:
                continue
        if values:
            return values
    position = 0
    while len(values) < MAX_CANDIDATES and (opening := _OPENING.search(text, position)):
        try:
            value, position = decoder.raw_decode(text, opening.start())
        except ValueError as error:
            # Looking further could mistake a piece of a broken answer for the whole.
            raise ValueError(f"The reply is not valid JSON: {error}. Reply with the JSON alone.") from None
        values.append(value)
    if not values:
        raise ValueError("The reply holds no JSON. Reply with one JSON value that matches the schema.")
    return values
