"""Strict form, and reading answers against a schema."""

import copy
import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from veil.core.errors import UsageError
from veil.core.strict import StrictSchemaError, check_strict, to_strict
from veil.runtime.turn.structured import OutputSchema

TEXT, NUMBER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def accepts(schema, value):
    return Draft202012Validator(schema).is_valid(value)


LOOSE = record(a=TEXT)
POSITIONS = {
    **{
        f"$.{key}": {key: LOOSE}
        for key in (
            *("items", "contains", "unevaluatedItems", "unevaluatedProperties", "propertyNames"),
            *("not", "if", "then", "else", "contentSchema"),
        )
    },
    **{f"$.{key}[1]": {key: [True, LOOSE]} for key in ("allOf", "anyOf", "oneOf", "prefixItems")},
    **{
        f'$.{key}["a b"]': {key: {"a b": LOOSE}}
        for key in ("$defs", "definitions", "patternProperties", "dependentSchemas")
    },
    "$.properties.items": record("items", items=LOOSE) | {"additionalProperties": False},
    "$.additionalProperties": {"type": "string", "additionalProperties": LOOSE},
    "$": {"type": ["object", "null"]},
}


@pytest.mark.parametrize("path", POSITIONS)
def test_every_subschema_position_is_checked_and_converted(path):
    schema = POSITIONS[path]
    before = copy.deepcopy(schema)
    with pytest.raises(StrictSchemaError) as raised:
        check_strict(schema)
    assert raised.value.path == path
    check_strict(to_strict(schema))
    assert schema == before


def test_the_check_wants_every_property_and_leaves_data_alone():
    with pytest.raises(StrictSchemaError, match=r"add \['a'\]"):
        check_strict(LOOSE | {"additionalProperties": False})
    data = {"default": LOOSE, "const": LOOSE, "enum": [LOOSE], "examples": [LOOSE]}
    assert to_strict(data) == data


@pytest.mark.parametrize(
    "change",
    [
        *({"additionalProperties": value} for value in (True, {}, TEXT)),
        *({"required": value} for value in ("a", True, None, [1], [["a"]], ["a", "a"], ["b"])),
    ],
)
def test_the_converter_refuses_to_guess(change):
    with pytest.raises(StrictSchemaError, match=r"^\$\.items: "):
        to_strict({"items": LOOSE | change})


def test_a_reference_to_an_optional_property_does_not_become_nullable():
    schema = record(
        "b",
        "c",
        a=record("x", x=TEXT),
        b={"$ref": "#/properties/a"},
        c={"$ref": "#/properties/a/properties/x"},
    )
    strict = to_strict(schema)
    value = {"a": None, "b": {"x": ""}, "c": ""}
    assert accepts(strict, value)
    assert not any(accepts(strict, value | change) for change in ({"b": None}, {"c": 1}))


@st.composite
def cases(draw, depth=3):
    """A schema, a value that matches it, and that value as strict form makes a model write it."""
    kind = draw(st.sampled_from(["leaf", "object", "object", "array", "union"] if depth else ["leaf"]))
    if kind == "leaf":
        schema = draw(st.sampled_from([TEXT, TEXT | {"enum": ["x"]}, TEXT | {"const": "x"}]))
        return schema, "x", "x"
    if kind == "object":
        schema, value, forced = record(), {}, {}
        for name in draw(st.lists(st.sampled_from(["a", "type", "required"]), min_size=1, unique=True)):
            schema["properties"][name], value[name], forced[name] = draw(cases(depth - 1))
            role = draw(st.sampled_from(["required", "given", "left out"]))
            if role == "required":
                schema["required"].append(name)
            elif role == "left out":
                del value[name]
                forced[name] = None
        return schema, value, forced
    schema, value, forced = draw(cases(depth - 1))
    if kind == "array":
        return {"type": "array", "items": schema}, [value], [forced]
    return {"anyOf": [NUMBER, schema]}, value, forced


@settings(max_examples=60)
@given(cases())
def test_what_strict_form_forces_is_read_back_as_the_plain_value(case):
    inner, value, forced = case
    answer = OutputSchema(record("it", it=inner))
    check_strict(answer.strict)
    assert to_strict(answer.strict) == answer.strict
    assert accepts(answer.strict, {"it": forced})
    assert answer.read(json.dumps({"it": forced})) == {"it": value}


def test_nulls_that_the_schema_allows_or_requires_stay():
    union = {"oneOf": [record("x", x=TEXT, y=TEXT), record("x", x=NULL, y=TEXT)]}
    schema = record(note={"type": ["string", "null"]}, either=union, next={"$ref": "#"}, size=NUMBER)
    answer = OutputSchema(schema | {"$schema": "http://json-schema.org/draft-07/schema#"})
    reply = {"note": None, "either": {"x": None, "y": None}, "next": {"size": None, "next": None}}
    assert answer.read(json.dumps(reply)) == {"note": None, "either": {"x": None}, "next": {}}


@pytest.mark.parametrize(
    "reply",
    [
        ' {"a": "``` }"}\n',
        'Here:\r\n```json\r\n{"a": "``` }"}\r\n```\r\nDone [1].',
        '```python\nx = {"a": "no"}\n```\n```\n{"a": "``` }", "b": null}\n```',
        'As [1] and {this} show, it is {"a": "``` }"}.',
        'On [2024-01-02] it was ```json {"a": "``` }"}```',
    ],
)
def test_the_json_is_found_in_a_reply(reply):
    assert OutputSchema(record("a", a=TEXT, b=NUMBER)).read(reply) == {"a": "``` }"}


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ("I could not.", "holds no JSON"),
        ('{"a": null}', r"\$\.a: None is not of type 'string'"),
        ('{"b": "2"}', r"(?s)\$\.b: '2' is not of type.*'a' is a required"),
        ('{"inner": {"a": "x"}, "a": "cut of', "not valid JSON"),
        ('{\'inner\': {"a": "x"}}', "not valid JSON"),
        ('{"a": "x", "b": NaN}', "NaN is not a JSON number"),
        ('{"a": "x", "c": 1e999}', "not a JSON number"),
        ('Either {"a": "x"} or {"a": "y"}', "several JSON values"),
        ("[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_reply_gets_words_for_the_model(reply, words):
    with pytest.raises(ValueError, match=words):
        OutputSchema(record("a", a=TEXT, b=NUMBER)).read(reply)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "array", "items": NUMBER}, [1]),
        ({"type": "boolean"}, False),
        ({"type": "object"}, {"any": 1}),
        (record(map={"type": "object", "additionalProperties": NUMBER}), {"map": {"any": 1}}),
        (record(anything={}), {"anything": [1]}),
        (record(a=TEXT) | {"allOf": [record(b=TEXT)]}, {"a": "x", "b": "y"}),
    ],
)
def test_what_strict_form_cannot_express_is_still_read(schema, value):
    answer = OutputSchema(schema)
    assert (answer.strict, answer.read(json.dumps(value))) == (None, value)


def test_keywords_that_strict_mode_may_refuse_are_enforced_locally():
    answer = OutputSchema(record("a", a=TEXT | {"minLength": 2, "default": "xy"}))
    assert answer.strict["properties"] == {"a": TEXT}
    with pytest.raises(ValueError, match="too short"):
        answer.read('{"a": "x"}')


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ([], "must be a JSON object"),
        (record(a={"type": "strng"}), r"wrong at \$\.properties\.a\.type"),
        (record(a={"pattern": "("}), "is not a 'regex'"),
        ({"$schema": []}, "wrong at"),
        (record(a={"$ref": "#/$defs/gone"}), "no schema inside it"),
        ({"$ref": "#/required", "required": []}, "no schema inside it"),
        ({"items": {"$ref": "#/components/a"}, "components": {"a": {"$ref": "b.json"}}}, "'b.json'"),
        ({"items": {"$ref": "#/components/a"}, "components": {"a": {"type": "strng"}}}, "is wrong"),
        ({"$ref": "#"}, "back to itself"),
        (json.loads('{"items":' * 100 + "{}" + "}" * 100), "nested more than 64"),
        ({"description": "x" * 300_000}, "larger than the limit"),
    ],
)
def test_a_wrong_schema_is_refused_before_any_request(schema, words):
    with pytest.raises(UsageError, match=words):
        OutputSchema(schema)


def test_a_remote_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(UsageError, match="fetches nothing"):
            OutputSchema(record(a={"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a.json"}))
        with pytest.raises(BlockingIOError):
            server.accept()
