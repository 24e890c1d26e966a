"""Rewrites tool schemas that Claude accepts into forms that other providers accept too.

One refused schema fails every turn, whether or not its tool is called. A rewritten, or *mended*,
schema may allow more than the original, but the client still checks each call against the original.
The result depends only on the schema and the dialect, so it is the same on every turn.
"""

import re
import warnings
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from msgspec import Raw
from msgspec.json import Decoder

from shunt_trio.config.dialects import Mend
from shunt_trio.wire.rawjson import UNREADABLE, encode, raw

Schema = dict[str, Any]

# The keywords that hold schemas: by name, in a list, and alone.
MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
SINGLES = (
    "items",
    "additionalProperties",
    "propertyNames",
    "contains",
    "not",
    "if",
    "then",
    "else",
)

_OPENAPI_KEYWORDS = frozenset(
    "type title description default enum format nullable anyOf properties required items pattern"
    " minimum maximum minLength maxLength minItems maxItems minProperties maxProperties".split()
)
_TYPES: dict[type, str] = {str: "string", bool: "boolean", int: "integer", Raw: "number"}
_TYPES |= {dict: "object", list: "array", type(None): "null"}
_TYPE_BY_KEYWORD = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "minItems", "maxItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "multipleOf"),
}
_SCALARS: list[Schema] = [{"type": type} for type in ("string", "number", "boolean", "object")]
_ANYTHING: list[Schema] = [*_SCALARS, {"type": "array", "items": {"anyOf": _SCALARS}}]
_NOTES = ("title", "description", "default")

# Providers compile patterns with Python, Go or Rust. Each of these fails in one of them:
# lookaround, named groups and flags; properties, references and JavaScript's own escapes; and a
# class that is empty or has a `[` in it.
_UNPORTABLE = re.compile(r"\(\?[^:]|\\[pPkcu0-9]|\[\^?\]|\[[^\]]*\[")
_HARMLESS_ESCAPE = re.compile(r"\\[^a-zA-Z0-9]")

_MAX_REPEAT = 256  # a grammar spells out a bound, one repetition at a time
_MAX_INLINED = 256  # references in one schema: they can double at each level
_MAX_CACHED_BYTES = 32 << 10

_DECODER = Decoder(Schema, float_hook=Raw)  # so that a number keeps its spelling


def mended(schema: Raw, mends: Mend) -> Raw:
    """Return `schema` rewritten for a provider that needs `mends`.

    If nothing has to change, the very same object is returned.
    """
    return _mend(bytes(schema), mends, False) or schema


def as_parameters(schema: Raw, mends: Mend) -> Raw:
    """Return `schema` as the `parameters` of an OpenAI function, with `mends` applied.

    The result is always of type `object`, and always has `properties`.
    """
    text = bytes(schema)
    return _mend(text if text.startswith(b"{") else b"{}", mends, True) or schema


def _mend(text: bytes, mends: Mend, is_parameters: bool) -> Raw | None:
    """Return the mended schema, or None if it needs no change or cannot be read.

    Results for small schemas are cached.
    """
    work = _cached if len(text) <= _MAX_CACHED_BYTES else _cached.__wrapped__
    return work(text, mends, is_parameters)


@lru_cache(maxsize=1024)
def _cached(text: bytes, mends: Mend, is_parameters: bool) -> Raw | None:
    """Decode a schema, apply `mends` and encode it again. Return None to keep the original.

    With `is_parameters`, the result is always an object schema with `properties`.
    """
    try:
        original = _DECODER.decode(text)
        schema = _Mender(original, mends).whole()
        if not is_parameters:
            return None if schema == original else raw(schema)
        schema["type"] = "object"
        schema.setdefault("properties", {})
        if Mend.OPENAPI not in mends:
            schema.setdefault("additionalProperties", True)
        return raw(schema)
    except UNREADABLE:
        return None


def _is_portable(pattern: object) -> bool:
    """Return whether the regular expression engines of all providers can compile `pattern`."""
    if not isinstance(pattern, str) or _UNPORTABLE.search(_HARMLESS_ESCAPE.sub("_", pattern)):
        return False
    try:
        with warnings.catch_warnings(action="error"):
            re.compile(pattern)
    except (re.error, Warning, OverflowError):
        return False
    return True


def _objects(value: object) -> list[Schema]:
    """Return the members of a JSON array that are objects, or [] if `value` is not an array."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _merged(schema: Schema, parts: list[Schema], *, all_hold: bool) -> Schema:
    """Fold `parts` into `schema`: as for `allOf` if `all_hold`, and otherwise as for `anyOf`."""
    merged = dict(schema)
    for part in parts:
        if all_hold:
            merged = part | merged
        properties = dict(merged.get("properties", {}))
        for name, new in part.get("properties", {}).items():
            old = properties.setdefault(name, new)
            if old != new and not all_hold and name not in schema.get("properties", {}):
                properties[name] = {"anyOf": [*old.get("anyOf", [old]), *new.get("anyOf", [new])]}
        if properties:
            merged["properties"] = properties
    lists = [part.get("required", []) for part in parts]
    needed = [
        name for names in lists for name in names if all_hold or all(name in n for n in lists)
    ]
    if needed:
        merged["required"] = list(dict.fromkeys([*schema.get("required", []), *needed]))
    return merged


class _Mender:
    """Walks one schema, and applies the mends to every schema inside it."""

    def __init__(self, root: Schema, mends: Mend) -> None:
        self._root = root
        self._mends = mends
        self._open = ["#"]  # the references that are being written out
        self._inlined = 0

    def whole(self) -> Schema:
        """Return the mended schema, whose top level is a plain object with no alternatives."""
        top = self._inline(self._root) if "$ref" in self._root else dict(self._root)
        alternatives = {key: _objects(top.pop(key, None)) for key in ("allOf", "anyOf", "oneOf")}
        for key in ("not", "enum", "const"):
            top.pop(key, None)
        if any(alternatives.values()) or "type" in top or Mend.TYPES in self._mends:
            top["type"] = "object"
        schema = self._schema(top)
        for key, parts in alternatives.items():
            parts = [self._schema(self._inline(part)) for part in parts]
            schema = _merged(schema, parts, all_hold=key == "allOf")
        return schema

    def _schema(self, given: object) -> Schema:
        """Return a copy of a schema with the mends applied to it and to every schema inside it."""
        schema = dict(given) if isinstance(given, dict) else {}  # `true` allows anything
        depth = len(self._open)
        if Mend.REFS in self._mends:
            schema = self._inline(schema, stays_open=True)
            schema = {k: v for k, v in schema.items() if k not in ("$defs", "definitions")}
        schema = self._with_inner_mended(_well_formed(schema))
        del self._open[depth:]
        if Mend.GRAMMAR in self._mends:
            schema = _for_a_grammar(schema)
        if Mend.TYPES in self._mends:
            schema = _typed(schema, is_openapi=Mend.OPENAPI in self._mends)
        return schema

    def _with_inner_mended(self, schema: Schema) -> Schema:
        """Mend the schemas nested in `schema`, in place, and return the result.

        With `Mend.TYPES`, the parts of an `allOf` are also merged into one new schema.
        """
        for key, value in schema.items():
            if key in MAPS:
                schema[key] = {name: self._schema(inner) for name, inner in value.items()}
            elif key in LISTS and key != "allOf":
                schema[key] = [self._schema(inner) for inner in value]
            elif key in SINGLES and (key == "items" or not isinstance(value, bool)):
                schema[key] = self._schema(value)
        parts = schema.get("allOf")
        if parts:
            # A part need not have a type of its own, and must not be given one.
            mends, self._mends = self._mends, self._mends & ~Mend.TYPES
            schema["allOf"] = parts = [self._schema(part) for part in parts]
            self._mends = mends
            if Mend.TYPES in mends:
                del schema["allOf"]
                return self._schema(_merged(schema, parts, all_hold=True))
        return schema

    def _inline(self, schema: Schema, *, stays_open: bool = False) -> Schema:
        """Replace a schema's `$ref` with what it points to.

        A reference that leads back to itself is replaced only by its type and description. With
        `stays_open`, the reference is remembered so that such a loop is seen further down.
        """
        schema = dict(schema)
        reference = schema.pop("$ref", None)
        while isinstance(reference, str):
            target = self._look_up(reference)
            self._inlined += 1
            if reference in self._open or self._inlined > _MAX_INLINED:
                target = {key: target[key] for key in ("type", "description") if key in target}
            if stays_open:
                self._open.append(reference)
            schema = target | schema
            reference = schema.pop("$ref", None)
        return schema

    def _look_up(self, reference: str) -> Schema:
        """Return the schema that a JSON pointer leads to, or an empty one if there is none."""
        target: Any = self._root if reference.startswith("#") else {}
        for step in unquote(reference).split("/")[1:]:
            members = dict(enumerate(target)) if isinstance(target, list) else target
            named = {str(k): v for k, v in members.items()} if type(members) is dict else {}
            target = named.get(step.replace("~1", "/").replace("~0", "~"))
        return target if isinstance(target, dict) else {}


def _well_formed(given: Schema) -> Schema:
    """Drop or repair the malformed and unportable keywords that only Claude tolerates."""
    schema = {k: v for k, v in given.items() if v is not None or k in ("default", "const")}
    items = schema.get("items")
    if isinstance(items, list):  # a tuple, as draft 7 wrote it
        schema["items"] = {"anyOf": items} if items else {}
    for keys, shape in ((MAPS, dict), ((*LISTS, "enum", "required"), list)):
        for key in keys:
            if not isinstance(schema.get(key, shape()), shape):
                del schema[key]
    if "required" in schema:
        schema["required"] = list(dict.fromkeys(map(str, schema["required"])))
    if not _is_portable(schema.get("pattern", "")):
        del schema["pattern"]
    if not all(map(_is_portable, schema.get("patternProperties", ()))):
        del schema["patternProperties"]
        schema.pop("additionalProperties", None)
    if "array" in _types_of(schema) and "items" not in schema:
        schema["items"] = {"anyOf": schema["prefixItems"]} if schema.get("prefixItems") else {}
    return schema


def _types_of(schema: Schema) -> list[str]:
    """Return the names in a schema's `type` as a list, whether it gives one, several or none."""
    stated = schema.get("type")
    return [each for each in (stated if type(stated) is list else [stated]) if type(each) is str]


def _for_a_grammar(schema: Schema) -> Schema:
    """Drop the constraints that a server cannot compile into a grammar for sampling."""
    bounds = ("minLength", "maxLength", "minItems", "maxItems")
    refused = [key for key in bounds if type(schema.get(key)) is int and schema[key] > _MAX_REPEAT]
    refused += ["pattern", "minContains", "maxContains"]
    if any(isinstance(value, str) and "/" in value for value in schema.get("enum", ())):
        schema = _with_enum_in_words(schema)
    return {key: value for key, value in schema.items() if key not in refused}


def _with_enum_in_words(schema: Schema) -> Schema:
    """Move a schema's `enum` into its description."""
    words = f"{schema.get('description', '')} One of {encode(schema['enum']).decode()}.".strip()
    return {key: value for key, value in schema.items() if key != "enum"} | {"description": words}


def _typed(given: Schema, *, is_openapi: bool) -> Schema:
    """Rewrite a schema to have exactly one type, or to be an `anyOf` of schemas that have."""
    schema = dict(given)
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    schema.pop("prefixItems", None)
    options = [*schema.pop("anyOf", ()), *schema.pop("oneOf", ())]
    types = _types_of(schema) or list(
        dict.fromkeys(_TYPES[type(v)] for v in schema.get("enum", ()))
    )
    types = types or [t for t, keys in _TYPE_BY_KEYWORD.items() if schema.keys() & keys][:1]
    if options and types == ["object"]:
        schema, options = _merged(schema, options, all_hold=False), []
    notes = {key: schema.pop(key) for key in _NOTES if key in schema}
    shapes = [shape for option in options for shape in option.get("anyOf", [option])]
    shapes = [shape for shape in shapes if not types or shape["type"] in types]
    if not shapes:
        shapes = [_of_type(schema, type) for type in types] or _ANYTHING
    if is_openapi:
        if len(shapes) > 1 and any(shape["type"] == "null" for shape in shapes):
            notes["nullable"] = True
            shapes = [shape for shape in shapes if shape["type"] != "null"] or _ANYTHING
        shapes = [_as_openapi(shape | notes if len(shapes) == 1 else shape) for shape in shapes]
        return shapes[0] if len(shapes) == 1 else notes | {"anyOf": shapes}
    return shapes[0] | notes if len(shapes) == 1 else notes | {"anyOf": shapes}


def _of_type(schema: Schema, name: str) -> Schema:
    """Return the part of `schema` that applies to values of the type `name`."""
    kind = "number" if name == "integer" else name
    others = {key for each, keys in _TYPE_BY_KEYWORD.items() if each != kind for key in keys}
    shape = {key: value for key, value in schema.items() if key not in others} | {"type": name}
    fitting = ("integer", "number") if name == "number" else (name,)
    values = [value for value in shape.pop("enum", ()) if _TYPES[type(value)] in fitting]
    if values:
        shape["enum"] = values
    if "required" in shape:
        shape["required"] = [n for n in shape["required"] if n in shape.get("properties", ())]
    if name == "array":
        shape.setdefault("items", {"anyOf": _SCALARS})
    return shape


def _as_openapi(shape: Schema) -> Schema:
    """Reduce a schema of one type to the subset of OpenAPI that Gemini accepts."""
    shape = dict(shape)
    for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        limit = shape.get(exclusive, "")
        if type(limit) in (int, Raw):
            step = 1 if bound == "minimum" else -1
            is_whole = shape["type"] == "integer" and type(limit) is int
            shape.setdefault(bound, limit + step if is_whole else limit)
    if shape.get("format") != "date-time":
        shape.pop("format", None)
    if "enum" in shape and (shape["type"] != "string" or "" in shape["enum"]):
        shape = _with_enum_in_words(shape)
    return {key: value for key, value in shape.items() if key in _OPENAPI_KEYWORDS}
