"""Pieces of config text, to be joined with `+`."""

import json

CAPABLE, EFFICIENT, JUDGE = "claude-opus-4-8", "claude-sonnet-4-6", "claude-haiku-4-5"
OPUS, SONNET = "claude-opus-5-6", "claude-sonnet-5-6"  # these bind their thinking
TODAYS = {"capable_target": OPUS, "efficient_target": SONNET}


def _lines(keys):
    """A dict becomes dotted keys. JSON's strings, numbers, booleans and lists are TOML's too."""
    for key, value in keys.items():
        if isinstance(value, dict):
            yield from (f"{json.dumps(key)}.{line}" for line in _lines(value))
        else:
            yield f"{json.dumps(key)} = {json.dumps(value)}\n"


def table(header, /, **keys):
    return f"{header}\n{''.join(_lines(keys))}"


def upstream(url, name="anthropic", kind="anthropic", auth="passthrough", **keys):
    return table("[[upstreams]]", name=name, kind=kind, base_url=url, auth=auth, **keys)


def judge(url):
    """The id `judge`, on an upstream of its own whose key is `judge-key`."""
    auth = {"mode": "api_key", "key": "judge-key", "header": "x_api_key"}
    route = table("[[routes]]", model="judge", provider="judge", upstream_model=JUDGE)
    return upstream(url, "judge", auth=auth) + route


def router(type, id="claude-auto", **keys):
    return table("[[models]]", id=id, router={"type": type, **keys})


def tiers(type="stage_router", id="claude-auto", **keys):
    return router(type, id, **{"capable_target": CAPABLE, "efficient_target": EFFICIENT} | keys)
