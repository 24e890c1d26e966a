"""The soak's upstreams. They check each request, play its fault, and put the call on their bill."""

import json
import random
import re
import secrets
from collections import deque
from functools import partial

import msgspec
import trio

from tests.soak import world
from tests.soak.books import Call, Fate, Line, Tokens
from tests.soak.logins import Logins
from tests.soak.socket_mode import Sockets
from tests.soak.world import MARK, Tag
from tests.support import anthropic_streams, chatgpt, openai_streams
from tests.support.upstream import CUT, HANG, Answer, json_answer, paced, sse_answer

FAULT_CHANCE = 0.7  # for each call of a turn that asks for one
DENIAL_OPENINGS = ("reset", "status", "forbidden", "overflow")
FAULTS = (*DENIAL_OPENINGS, "cut", "short", "stall", "trickle", "garbage")
GZIP_REFUSAL_CHANCE = 0.1  # at the upstream `chat`. It may not cost a turn.
FLOOD, WAIT = "flood", "wait"

_VERDICTS = {
    b"p_solve": lambda chance: json.dumps(
        {
            "crux": f"{MARK}-verdict",
            "primary_rule": "SUP-1",
            "capability_boundary": "supported",
            "p_solve": chance,
        }
    ),
    b'"escalate"': lambda chance: json.dumps({"reason": MARK, "escalate": chance < 0.3}),
    b"APPROVE": lambda chance: f"REDO {MARK}-plan" if chance < 0.5 else "APPROVE",
    b"": lambda chance: json.dumps({"group": "big" if chance < 0.5 else "small"}),
}
# For each upstream, the keys that it takes: with the account's name, and who pays.
_KEYS = {
    "anthropic": {
        "caller": ("", "key"),
        "console": ("", "key"),
        "subscriber": ("", "subscription"),
    },
    "pool": {f"pool_{name}": (name, "key") for name in world.ACCOUNTS},
    **{name: {name: ("", "key")} for name in ("chat", "responses", "judge")},
}
_SECRET = re.compile(rf"{world.key('')}(\w+)|{chatgpt.SECRET}".encode())


class _Asked(msgspec.Struct):
    model: str
    stream: bool = False
    max_tokens: int | None = None


class Providers:
    def __init__(self, seed, books, findings, now):
        self.logins = Logins(seed, findings, now)
        self.was_called = {}  # for each turn that is running
        self.penniless_from = None  # the first turn for which nothing may be paid
        self._books, self._findings, self._now = books, findings, now
        self._rng = random.Random(f"{seed} providers")
        self._stalled = deque(maxlen=64)
        self._sockets = {
            name: Sockets(partial(self.answer, name), seed, findings) for name in world.WITH_SOCKETS
        }

    async def answer(self, upstream, request, on_socket=False):
        if "upgrade" in request.headers and not on_socket:
            self._owner(upstream, request)
            return await self._sockets[upstream].accept(request)
        if request.first_line[0] == "GET":
            return anthropic_streams.error(404)
        if upstream == "chatgpt" and request.path != "/v1/responses":
            return await self.logins.answer(request)
        if not (owner := self._owner(upstream, request)):
            return anthropic_streams.error(401)
        if request.is_gzipped and upstream == "chat" and self._rng.random() < GZIP_REFUSAL_CHANCE:
            self._findings.count("refusals of gzip")
            return Answer(b"No gzip here.", 415)
        tag, asked = Tag.find(request.body), msgspec.json.decode(request.body, type=_Asked)
        is_refresh = asked.max_tokens == 0
        line = Line(upstream, asked.model, *owner, is_refresh)
        self._check(line, tag, request.body)
        self._note_manner(request, line)
        tokens = self._tokens(line)
        answer = self._whole(line, asked, tag, tokens, request.body)
        spoil = self._spoiled_on_socket if on_socket else self._spoiled
        answer, fate = spoil(answer, self._fault(tag, is_refresh))
        if fate is Fate.BEGUN and upstream not in ("anthropic", "pool"):
            fate = Fate.SPOILED  # only Messages reports the prompt at a stream's start
        call = Call(tag.turn, self._now(), line, tokens, fate, len(request.body))
        self._books.add(tag.session, call)
        if is_refresh:
            await trio.sleep(0.05)  # so that turns, reloads and stops come in the middle of some
        return answer

    def _owner(self, upstream, request):
        """The account and the payer, or None. A secret that is meant for another is a fault."""
        headers = dict(request.headers)
        said = headers.pop("authorization", "") + headers.pop("x-api-key", "")
        if stray := _SECRET.search(str(headers).encode()) or _find_secret(request.body):
            self._findings.fault("a secret went astray", f"{stray[0]} to {upstream}")
        if upstream == "chatgpt" and MARK not in said:
            user = self.logins.user_of(said.removeprefix("Bearer "))
            return user and (user, "subscription")
        if not (owner := _KEYS.get(upstream, {}).get(said.rpartition(world.key(""))[2])):
            self._findings.fault("a secret went astray", f"{said!r} to {upstream}")
        return owner

    def _check(self, line, tag, body):
        if line.upstream != "judge" and world.checksum(body) != tag.history:
            self._findings.fault("an upstream got the wrong history", f"{tag} at {line}")
        if line.is_refresh:
            return
        if tag.turn in self.was_called:
            self.was_called[tag.turn] = True
        is_paid = line.payer == "key" and any(world.PRICES[line.model])
        if is_paid and self.penniless_from is not None and tag.turn >= self.penniless_from:
            self._findings.fault("a call was paid for past the budget", f"{tag} at {line}")

    def _note_manner(self, request, line):
        authorization = request.headers.get("authorization", "")
        self._findings.count("calls that were gzipped", request.is_gzipped)
        self._findings.count("calls with a Console login", world.key("console") in authorization)
        if line.is_refresh and "sk-ant-oat" in authorization:
            self._findings.fault("a refresh was sent with a login", line)

    def _tokens(self, line):
        """They differ from call to call, which lets each be found again in the store."""
        draw = self._rng.randrange
        if line.is_refresh:
            return Tokens(draw(1, 500), draw(2000, 30_000), 0, 0)
        written = draw(2000) if line.upstream in ("anthropic", "pool", "judge") else 0
        return Tokens(draw(1, 500), draw(2000, 30_000), written, draw(50, 100))

    def _whole(self, line, asked, tag, tokens, body):
        text = world.answer_to(tag.turn)
        if line.upstream == "judge":
            text = next(make for sign, make in _VERDICTS.items() if sign in body)(
                self._rng.random()
            )
        blocks = [] if line.is_refresh else [anthropic_streams.text(text)]
        if line.upstream == "chat":
            return _chat(blocks, tokens)
        if line.upstream in ("responses", "chatgpt"):
            return _responses(blocks, tokens, asked)
        answer = _messages(blocks, tokens, asked)
        if line.payer == "subscription":
            used = self._rng.random()
            answer.headers |= anthropic_streams.limit_headers(h5=(used, 9000), d7=(used, 300_000))
        elif line.upstream == "pool":
            left = str(self._rng.randrange(100))
            answer.headers |= {"x-ratelimit-limit": "100", "x-ratelimit-remaining": left}
        return answer

    def _fault(self, tag, is_refresh):
        if is_refresh:
            return "status" if self._rng.random() < 0.02 else ""
        if tag.fault != WAIT and self._rng.random() > FAULT_CHANCE:
            return ""
        if tag.fault == "stall":  # once for a turn, since each takes seconds
            if tag.turn in self._stalled:
                return ""
            self._stalled.append(tag.turn)
        return tag.fault

    def _spoiled(self, answer, fault):
        """What `fault` makes of a good answer, and so what is owed for it."""
        rng, script = self._rng, answer.script
        if not fault:
            return answer, Fate.WHOLE
        if fault in DENIAL_OPENINGS:
            return _refusal(fault, rng), Fate.REFUSED
        is_stream = not isinstance(script, bytes)
        whole = b"".join(script) if is_stream else script
        start = script[: rng.randrange(1, 5)] if is_stream else [script[:40]]
        begun, size = Fate.BEGUN if is_stream else Fate.SPOILED, rng.randrange(40, 120)
        if fault == "trickle":
            pieces = [whole[at : at + size] for at in range(0, len(whole), size)]
            return Answer(paced(pieces, 0.001), 200, answer.headers), Fate.WHOLE
        steps, fate = {
            "cut": ([*start, CUT], begun) if rng.randrange(2) else ([CUT], Fate.SPOILED),
            "short": (start, begun),
            "stall": ([*start, HANG], begun),
            "garbage": ([rng.randbytes(2000)], Fate.SPOILED),
            FLOOD: ([b"x" * (1 << 20), 0] * 17 if fault == FLOOD else [], Fate.SPOILED),
            WAIT: ([*script[:2], *[0.5, b": still here\n\n"] * 600], begun),
        }[fault]
        return Answer(steps, 200, answer.headers), fate

    def _spoiled_on_socket(self, answer, fault):
        """The same for a WebSocket, which carries only whole events and has no end but a cut."""
        if fault == "trickle":
            return sse_answer(paced(answer.script, 0.001)), Fate.WHOLE
        if fault in ("short", "garbage", FLOOD):
            size = 17 << 20 if fault == FLOOD else 2000
            odd = [] if fault == "short" else [openai_streams.event("odd", filler="x" * size)]
            return sse_answer([answer.script[0], *odd, CUT]), Fate.SPOILED
        return self._spoiled(answer, fault)


def _find_secret(body):
    """Two plain searches are far quicker than the pattern."""
    is_there = world.key("").encode() in body or chatgpt.SECRET.encode() in body
    return is_there and _SECRET.search(body)


def _refusal(fault, rng):
    if fault == "reset":
        return CUT
    if fault == "overflow":
        return anthropic_streams.error(400, "prompt is too long")
    statuses = (403,) if fault == "forbidden" else (400, 401, 404, 429, 529)
    return anthropic_streams.error(rng.choice(statuses))


def _messages(blocks, tokens, asked):
    usage = {
        "input_tokens": tokens.input,
        "cache_read_input_tokens": tokens.read,
        "cache_creation_input_tokens": tokens.written,
        "output_tokens": tokens.output,
    }
    whole = anthropic_streams.message(blocks, asked.model, usage)
    return sse_answer(anthropic_streams.frames(whole)) if asked.stream else json_answer(whole)


def _chat(blocks, tokens):
    usage = {
        "prompt_tokens": tokens.input + tokens.read,
        "prompt_tokens_details": {"cached_tokens": tokens.read},
        "completion_tokens": tokens.output,
    }
    *frames, _, done = openai_streams.chat_stream(blocks)
    return sse_answer([*frames, openai_streams.data({"choices": [], "usage": usage}), done])


def _responses(blocks, tokens, asked):
    usage = {
        "input_tokens": tokens.input + tokens.read,
        "input_tokens_details": {"cached_tokens": tokens.read},
        "output_tokens": tokens.output,
    }
    response = {
        "id": f"resp_{secrets.token_hex(8)}",
        "status": "completed",
        "error": None,
        "usage": usage,
    }
    if not asked.stream:
        return json_answer(response | {"output": [{"type": "message", "content": blocks}]})
    *frames, _ = openai_streams.responses_stream(blocks)
    return sse_answer([*frames, openai_streams.event("completed", response=response)])
