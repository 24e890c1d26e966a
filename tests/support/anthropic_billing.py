"""Anthropic's prompt cache and its bill, by the documented rules. A token is four bytes."""

import hashlib
import json
from dataclasses import dataclass, replace

from shunt_trio import clock
from tests.support.anthropic_streams import blocks_of

LOOKBACK = 20
_LIVES = {"5m": 300, "1h": 3600}
# Dollars for a million tokens of input, of output, and read from the cache.
_PRICES = {
    "claude-haiku-4-5": (1, 5, 0.1),
    "claude-sonnet-4-6": (3, 15, 0.3),
    "claude-opus-4-8": (5, 25, 0.5),
    "claude-haiku-5-5": (0.1, 0.5, 0.01),
    "claude-sonnet-5-5": (2, 10, 0.1),
    "claude-sonnet-5-6": (2, 10, 0.1),
    "claude-opus-5-5": (4, 20, 0.2),
    "claude-opus-5-6": (4, 20, 0.2),
    "claude-fable-5-2": (8, 40, 0.2),
    "claude-mythos-5-2": (8, 40, 0.2),
}


@dataclass
class Charge:
    model: str
    input: int
    read: int
    written: dict  # by the marker's ttl
    output: int
    speed: str = "standard"
    geo: str = "global"
    searches: int = 0
    passes: tuple = ()  # of (type, Charge), which the figures above leave out

    @property
    def prompt(self):
        return self.input + self.read + sum(self.written.values())

    @property
    def dollars(self):
        input_price, output_price, read_price = _PRICES[self.model]
        weighted = self.input + self.written["5m"] * 1.25 + self.written["1h"] * 2
        tokens = (
            weighted * input_price + self.read * read_price + self.output * output_price
        ) / 1e6
        tokens *= 5 if self.model == "claude-haiku-5-5" and self.prompt > 100_000 else 1
        tokens *= (2 if self.speed == "fast" else 1) * (1.1 if self.geo == "us" else 1)
        return tokens + self.searches * 0.01 + sum(charge.dollars for _, charge in self.passes)

    @property
    def usage(self):
        iterations = [
            charge._counts
            | {"type": type}
            | ({} if type == "compaction" else {"model": charge.model})
            for type, charge in (*self.passes, ("message", self))
        ]
        return self._counts | ({"iterations": iterations} if self.passes else {})

    @property
    def _counts(self):
        return {
            "input_tokens": self.input,
            "cache_creation_input_tokens": sum(self.written.values()),
            "cache_read_input_tokens": self.read,
            "cache_creation": {
                f"ephemeral_{ttl}_input_tokens": n for ttl, n in self.written.items()
            },
            "output_tokens": self.output,
            "speed": self.speed,
            "inference_geo": self.geo,
            "server_tool_use": {"web_search_requests": self.searches},
        }


@dataclass
class _Prefix:
    """The prompt up to and including one block."""

    digest: bytes
    tokens: int
    role: str
    marker: dict | None
    position: int  # a run of calls, or of results, takes one


def _prefixes(body, workspace=""):
    parts = [("tools", tool) for tool in body.get("tools", ()) if not tool.get("defer_loading")]
    parts += [("prompt", block) for block in blocks_of(body.get("system", []))]
    parts += [
        (m["role"], block) for m in body["messages"] for block in blocks_of(m.get("content", []))
    ]
    running, tokens, prefixes = hashlib.sha256(f"{workspace} {body['model']}".encode()), 0, []
    # A change of one of these loses the cache of the messages, and not that of what precedes them.
    settings = [body.get("thinking"), body.get("tool_choice"), body.get("speed", "standard")]
    if not any("output_config" in message for message in body["messages"]):
        settings.append(body.get("output_config", {}).get("effort"))
    position, previous = 0, None
    for role, block in parts:
        kind = block.get("type")
        position += kind != previous or kind not in ("tool_use", "tool_result")
        previous = kind
        bare = {key: value for key, value in block.items() if key != "cache_control"}
        encoded = json.dumps([role, bare], sort_keys=True).encode()
        running.update(encoded)
        if role not in ("tools", "prompt"):
            running.update(json.dumps(settings, sort_keys=True).encode())
        tokens += len(encoded) // 4
        prefixes.append(
            _Prefix(running.digest(), tokens, role, block.get("cache_control"), position)
        )
    prefixes[-1].marker = prefixes[-1].marker or body.get("cache_control")
    return prefixes


def _add_extras(charge, body):
    """The model uses every server tool that it is offered, once."""
    charge.speed, charge.geo = body.get("speed", "standard"), body.get("inference_geo", "global")
    small = Charge(charge.model, 700, 0, {"5m": 0, "1h": 0}, 50, charge.speed, charge.geo)
    for tool in body.get("tools", ()):
        charge.searches += tool.get("type", "").startswith("web_search_")
        if tool.get("type", "").startswith("advisor_"):
            advice = replace(small, model=tool["model"], speed="standard")
            charge.passes += (("advisor_message", advice),)
    for edit in body.get("context_management", {}).get("edits", ()):
        if edit["type"].startswith("compact_"):
            charge.passes += (("compaction", small),)


def count_tokens(body):
    return _prefixes(body)[-1].tokens


class Billing:
    """Without `bookmarks`, only the last marker among the messages has any effect."""

    def __init__(self, bookmarks=True):
        self.charges = []
        self._bookmarks = bookmarks
        self._entries = {}  # digest: (last use, life)

    @property
    def total(self):
        return sum(charge.dollars for charge in self.charges)

    def charge(self, body, content, workspace="", began=None):
        """Each workspace has its own cache, and an entry lives from when its request `began`."""
        prefixes, now = _prefixes(body, workspace), clock.now() if began is None else began
        marked = [at for at, prefix in enumerate(prefixes) if prefix.marker]
        if not self._bookmarks:
            fixed = [at for at in marked[:-1] if prefixes[at].role in ("tools", "prompt")]
            marked = fixed + marked[-1:]
        read = max((self._look_back(prefixes[: at + 1], now) for at in marked), default=0)
        written, covered = dict.fromkeys(_LIVES, 0), read
        for prefix in (prefixes[at] for at in marked):
            ttl = prefix.marker.get("ttl", "5m")
            used, life = self._entries.get(prefix.digest, (now, 0))
            life = life if now - used <= life else 0
            self._entries[prefix.digest] = (max(now, used), max(life, _LIVES[ttl]))
            written[ttl] += max(prefix.tokens - covered, 0)
            covered = max(covered, prefix.tokens)
        output = len(json.dumps(content)) // 4
        charge = Charge(body["model"], prefixes[-1].tokens - covered, read, written, output)
        _add_extras(charge, body)
        self.charges.append(charge)
        return charge

    def _look_back(self, prefixes, now):
        """A one-hour marker does not find what was cached for five minutes."""
        asked = _LIVES[prefixes[-1].marker.get("ttl", "5m")]
        for prefix in reversed(
            [p for p in prefixes if prefixes[-1].position - p.position < LOOKBACK]
        ):
            used, life = self._entries.get(prefix.digest, (now, -1))
            if now - used <= life and life >= asked:
                self._entries[prefix.digest] = (max(now, used), life)
                return prefix.tokens
        return 0
