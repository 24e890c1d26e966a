"""Finding a verdict in whatever a judge wrote around it."""

import json
import re
from typing import Any, NoReturn

# Each false start costs time in proportion to the reply, so there may be only so many.
_MAX_FALSE_STARTS = 256
_OBJECT_START = re.compile(r'\{\s*["}]')


def _refuse_constant(name: str) -> NoReturn:
    """Raise `ValueError` for `NaN` or `Infinity`, which Python's JSON decoder would accept."""
    raise ValueError(f"{name} is not JSON")


_decode = json.JSONDecoder(parse_constant=_refuse_constant).raw_decode


def last_object(text: str) -> dict[str, Any] | None:
    """Return the last complete top-level JSON object in `text`, or None if there is none."""
    found, at, false_starts = None, 0, 0
    while start := _OBJECT_START.search(text, at):
        try:
            found, at = _decode(text, start.start())
        except json.JSONDecodeError as error:
            at, false_starts = error.pos, false_starts + 1
            if false_starts > _MAX_FALSE_STARTS:
                return None
        except (ValueError, RecursionError):
            return None
    return found


def object_schema(**properties: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON schema of an object with exactly these members, in this order."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def follow(pointer: str, value: object) -> object:
    """Return the part of `value` that a JSON Pointer refers to, or None if there is none."""
    for token in pointer.split("/")[1:]:
        if isinstance(value, list):
            value = {str(index): each for index, each in enumerate(value)}
        if not isinstance(value, dict):
            return None
        value = value.get(token.replace("~1", "/").replace("~0", "~"))
    return value
