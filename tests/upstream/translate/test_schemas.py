import json
import random

import fastjsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from shunt_trio.config.dialects import DIALECTS, Mend
from shunt_trio.upstream.translate.schemas import as_parameters, mended
from tests.support import mcp_server, schema_rules
from tests.support.openai_rules import Refused
from tests.support.openai_turns import CHAT, KINDS, OPENAI, request, tool
from tests.upstream.translate.test_properties import mutated

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
RULES = {
    "openai": schema_rules.common,
    "kimi": schema_rules.moonshot,
    "gemini": schema_rules.gemini,
    "xai": schema_rules.xai,
    "glm": schema_rules.no_references,
    "llama.cpp": schema_rules.llama_cpp,
}


def holding(schema, **more):
    return {"type": "object", "properties": {"a": schema}, **more}


def mend(schema, dialect="openai"):
    given = request(schema=schema).raw("schema")
    return json.loads(bytes(as_parameters(given, DIALECTS[dialect].schemas)))


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize(
    "pattern",
    [
        r"^[^\p{Cc}]+$",
        "^(?!_)",
        "(?<=a)b",
        "(?<n>a)",
        r"(a)\1",
        r"\u{1F600}",
        r"[^\0]",
        "[^]",
        "[^[a]",
        "(",
        r"[\w-.]",
    ],
)
def test_a_pattern_that_some_provider_cannot_compile_is_left_out(kind, pattern):
    schema = holding({"type": "array", "items": STRING | {"pattern": pattern}})
    [sent] = kind.send(OPENAI, tools=[tool(input_schema=schema)])["tools"]
    assert sent.get("function", sent)["parameters"]["properties"]["a"]["items"] == STRING


@pytest.mark.parametrize(
    "schema",
    [
        STRING | {"pattern": r"^(?:[a-z\]]|\d){1,9}\\p\(?$"},
        {"properties": {"pattern": STRING, "required": STRING, "$ref": STRING}},
        {"default": {"pattern": "(", "type": "array"}, "enum": [{"required": 1}, None]},
        {"type": "number", "multipleOf": 0.1, "default": None},
    ],
)
def test_what_only_looks_like_a_fault_keeps_its_bytes(schema):
    given = Raw(json.dumps(holding(schema), indent=1))
    assert mended(given, Mend.NONE) is given


@pytest.mark.parametrize(
    ("dialect", "given", "sent"),
    [
        ("openai", {"type": "array"}, {"type": "array", "items": {}}),
        ("openai", {"items": [STRING, INTEGER]}, {"items": {"anyOf": [STRING, INTEGER]}}),
        ("openai", STRING | {"required": True, "description": None}, STRING),
        ("openai", True, {}),
        ("openai", {"patternProperties": {r"\p{L}": STRING}, "additionalProperties": False}, {}),
        ("kimi", {"enum": ["x"]}, {"enum": ["x"], "type": "string"}),
        (
            "kimi",
            STRING | {"anyOf": [{"const": "x"}, {"minLength": 3}]},
            {"anyOf": [STRING | {"enum": ["x"]}, STRING | {"minLength": 3}]},
        ),
        ("kimi", {"$ref": "#/$defs/n", "description": "d"}, INTEGER | {"description": "d"}),
        ("kimi", {"type": "object", "required": ["gone"]}, {"type": "object", "required": []}),
        ("gemini", INTEGER | {"exclusiveMinimum": 0, "multipleOf": 2}, INTEGER | {"minimum": 1}),
        ("gemini", {"type": ["string", "null"], "format": "uri"}, STRING | {"nullable": True}),
        ("gemini", {"const": "x"}, STRING | {"enum": ["x"]}),
        (
            "gemini",
            {"enum": [1, 2], "description": "Size."},
            INTEGER | {"description": "Size. One of [1,2]."},
        ),
        ("gemini", {"oneOf": [STRING, INTEGER]}, {"anyOf": [STRING, INTEGER]}),
        ("gemini", {"allOf": [{"$ref": "#/$defs/n"}, {"maximum": 9}]}, INTEGER | {"maximum": 9}),
        ("gemini", {"type": "object", "propertyNames": STRING}, {"type": "object"}),
        ("glm", {"$ref": "#"}, {"type": "object"}),
        ("xai", STRING | {"enum": ["a/b"]}, STRING | {"description": 'One of ["a/b"].'}),
        (
            "llama.cpp",
            STRING | {"pattern": r"\S", "minLength": 1, "maxLength": 524288},
            STRING | {"minLength": 1},
        ),
    ],
)
def test_a_schema_is_put_in_the_form_that_its_provider_takes(dialect, given, sent):
    assert mend(holding(given, **{"$defs": {"n": INTEGER}}), dialect)["properties"]["a"] == sent


def test_alternatives_at_the_top_become_one_object():
    one = {"properties": {"kind": {"const": 1}, "x": STRING}, "required": ["kind", "x"]}
    two = {"properties": {"kind": {"const": 2}}, "required": ["kind"]}
    schema = mend({"oneOf": [one, {"$ref": "#/$defs/two"}], "$defs": {"two": two}})
    assert schema["properties"] == {"kind": {"anyOf": [{"const": 1}, {"const": 2}]}, "x": STRING}
    assert (schema["required"], "oneOf" in schema) == (["kind"], False)


def test_a_model_brings_its_makers_rules_to_any_upstream():
    body = CHAT.send(
        backend={"model": "google/gemini-3.8-flash"}, tools=[tool(input_schema=mcp_server.SCHEMA)]
    )
    schema_rules.gemini(body["tools"][0]["function"]["parameters"])


@pytest.mark.parametrize("dialect", RULES)
def test_each_mock_refuses_the_schema_as_claude_takes_it(dialect):
    with pytest.raises(Refused):
        RULES[dialect](mcp_server.SCHEMA)


def test_references_that_double_at_each_level_do_not_blow_up():
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    schema = holding({"$ref": "#/$defs/0"}, **{"$defs": levels})
    assert len(json.dumps(mend(schema, "gemini"))) < 100_000


LEAVES = [
    (STRING | {"pattern": "^(?!_)", "maxLength": 9999}, "x"),
    ({"type": ["integer", "null"], "exclusiveMinimum": 0}, 1),
    ({"enum": ["a/b", 1.5]}, 1.5),
    ({"const": True}, True),
    ({"$ref": "#/definitions/text", "description": "d"}, "x"),
    ({"type": "array"}, ["x"]),
    ({}, 7),
]


def _around(inner):
    def wrapped(pair, other, way):
        (schema, value), (second, _) = pair, other
        return [
            (holding(schema, required=["a"], additionalProperties=False), {"a": value}),
            ({"type": "array", "items": schema}, [value]),
            ({"type": "array", "items": [schema, second]}, [value]),
            ({"anyOf": [second, schema]}, value),
            ({"allOf": [schema, {"description": "d"}]}, value),
            ({"type": "object", "anyOf": [holding(second), holding(schema)]}, {"a": value}),
        ][way]

    return st.builds(wrapped, inner, inner, st.integers(0, 5))


@pytest.mark.parametrize("dialect", RULES)
@settings(max_examples=60)
@given(st.recursive(st.sampled_from(LEAVES), _around, max_leaves=6))
def test_a_mended_schema_is_taken_and_still_allows_a_good_call(dialect, pair):
    schema = mend(holding(pair[0], definitions={"text": STRING}), dialect)
    schema_rules.common(schema)
    RULES[dialect](schema)
    fastjsonschema.validate(schema, {"a": pair[1]}, use_default=False)


@pytest.mark.parametrize("dialect", RULES)
def test_no_odd_schema_raises(dialect):
    chance, inner = random.Random(0), mcp_server.SCHEMA["properties"]
    rich = mcp_server.SCHEMA | {"anyOf": [holding({"allOf": [*inner.values()]})] * 2}
    for _ in range(400):
        assert mend(mutated(rich, chance, 0.06), dialect)["type"] == "object"
