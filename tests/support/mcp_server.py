"""An MCP server on stdio, with one tool whose name and schema only Claude takes as they are."""

import json
import sys

NAME = "look_up_a_ticket_in_the_tracker_by_its_title_or_by_its_number"
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "title": {"type": "string", "pattern": r"^(?!_)[^\p{Cc}]+$", "maxLength": 65536},
        "owner": {"$ref": "#/$defs/person", "description": "Whose it is."},
        "labels": {"type": "array"},
        "number": {"type": ["integer", "null"], "exclusiveMinimum": 0},
        "priority": {"enum": [1, 2, 3]},
        "state": {"type": "string", "anyOf": [{"const": "open"}, {"enum": ["won't/fix"]}]},
        "fields": {"type": "object", "propertyNames": {"type": "string", "format": "uri"}},
    },
    "required": ["title"],
    "$defs": {"person": {"type": "object", "properties": {"boss": {"$ref": "#/$defs/person"}}}},
}


def answer(method, params):
    if method == "initialize":
        about = {"name": "tracker", "version": "1"}
        version = params["protocolVersion"]
        return {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        return {"tools": [{"name": NAME, "description": "Finds a ticket.", "inputSchema": SCHEMA}]}
    if method == "tools/call":
        return {"content": [{"type": "text", "text": f"Ticket 7: {params['arguments']['title']}"}]}
    return {}


if __name__ == "__main__":
    for line in sys.stdin:
        if "id" in (asked := json.loads(line)):
            result = answer(asked["method"], asked.get("params", {}))
            print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}), flush=True)
