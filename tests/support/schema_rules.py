"""What providers refuse in a tool's schema, as their errors in public bug reports have it."""

import re

from tests.support.openai_rules import require

_OPENAPI = set(
    "type format title description nullable enum maxItems minItems properties required default"
    " minProperties maxProperties minLength maxLength pattern anyOf items minimum maximum".split()
)


def nodes(schema):
    yield schema
    if not isinstance(schema, dict):
        return
    for key in "properties", "patternProperties", "$defs", "definitions":
        for inner in schema.get(key, {}).values():
            yield from nodes(inner)
    for key in "anyOf", "oneOf", "allOf", "prefixItems":
        for inner in schema.get(key, ()):
            yield from nodes(inner)
    for key in "items", "additionalProperties", "propertyNames", "not":
        if isinstance(schema.get(key), dict | list):
            yield from nodes(schema[key])


def _compiles(pattern):
    try:
        return re.compile(pattern) and not re.search(r"\(\?<?[=!]", pattern)
    except re.error:
        return False


def common(root):
    require(root.get("type") == "object", "the schema must have type 'object'")
    require(not root.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"}, "not at the top level")
    for node in nodes(root):
        require(isinstance(node, dict), f"{node} is not of type 'object'")
        for pattern in node.get("pattern", ""), *node.get("patternProperties", ()):
            require(_compiles(pattern), f"{pattern} is not a 'regex'")
        require(node.get("type") != "array" or "items" in node, "array schema missing items")
        require(isinstance(node.get("required", []), list), "required is not of type 'array'")
        require(node.get("description", "") is not None, "None is not of type 'string'")


def no_references(root):
    require(all("$ref" not in node for node in nodes(root)), "a $ref was not resolved")


def moonshot(root):
    for node in nodes(root):
        require("$ref" not in node or len(node) == 1, "conflicting keywords after $ref expansion")
        require(node.keys() & {"type", "anyOf", "$ref"}, "type is not defined")
        require(not {"type", "anyOf"} <= node.keys(), "type should be defined in anyOf items")
        require({*node.get("required", ())} <= {*node.get("properties", ())}, "unknown required")


def gemini(root):
    moonshot(root)
    for node in nodes(root):
        require(node.keys() <= _OPENAPI, f"Unknown name {node.keys() - _OPENAPI}")
        require(isinstance(node.get("type", ""), str), "Proto field is not repeating")
        require(all(type(v) is str and v for v in node.get("enum", ())), "enum: not TYPE_STRING")
        require(node.get("format") in (None, "date-time"), "only 'date-time' is supported")


def xai(root):
    for node in nodes(root):
        require(not node.keys() & {"minContains", "maxContains"}, "Invalid arguments")
        require("/" not in str(node.get("enum")), "Invalid arguments passed to the model")


def llama_cpp(root):
    for node in nodes(root):
        require(re.fullmatch(r"\^.*\$", node.get("pattern", "^$")), "Pattern must start with '^'")
        require(node.get("maxLength", 0) < 2000, "failed to parse grammar")
