"""The turns that the soak sends. They follow from the seed, but for how they interleave.

| A session | Its turns |
|---|---|
| `_Racing` | Overlap, each with a history of its own, from sub-agents too, over two routers |
| `_Growing` | Follow each other, and add to a history that is large enough for the parse cache |
| `_Codex` | Speak Responses, and are relayed |
| `_Continuing` | Send back each answer, so that they can be continued on a WebSocket |
| `_ContinuingCodex` | The same, in Responses |
| `_RoutedCodex`, `_Chat` | Speak Responses or Chat Completions, and are translated on arrival |
"""

import itertools
import random
from dataclasses import dataclass

import msgspec

from shunt_trio.wire.parse_cache import SMALLEST_BODY
from tests.soak import providers, world
from tests.soak.books import session_id
from tests.soak.world import MARK, Tag
from tests.support import conversation
from tests.support.anthropic_streams import text

OPEN_SESSIONS = 64
FLOOD_SHARE = 0.01  # of the faults
STEPS = ["Read", "Edit", "Bash", "Bash!", "Read+Grep", "Bash!+Bash!", "text"]
MESSAGES, RESPONSES, CHAT = "/v1/messages", "/v1/responses", "/v1/chat/completions"


@dataclass
class Turn:
    tag: Tag
    path: str
    headers: dict
    fields: dict
    session: "_Session"
    client: str = "Claude Code"


class _Session:
    is_busy = False

    def __init__(self, number, rng):
        self.number, self.id, self.rng = number, session_id(number), rng
        self.turns_left = rng.randrange(5, 45)
        self.credential = {"x-api-key": world.key("caller")}
        if rng.random() < 0.3:
            login = f"Bearer sk-ant-oat-{world.key(rng.choice(['subscriber', 'console']))}"
            self.credential = {"x-api-key": None, "authorization": login}

    def _passage(self, size):
        return world.passage(self.rng.randbytes(size // 2).hex())

    def _tag(self, number, fault, history):
        return Tag(self.number, number, world.checksum(msgspec.json.encode(history)), fault)

    def _turn(self, tag, messages, model, agent=None, **hints):
        fields = conversation.request(messages, model, stream=self.rng.random() < 0.8)
        fields["system"].insert(1, text(str(tag)))
        team = {"x-team": self.rng.choice([*world.TEAMS])}
        headers = conversation.headers(self.id, agent, **hints) | self.credential | team
        return Turn(tag, MESSAGES, headers | world.AUTH, fields, self)


class _Racing(_Session):
    def turn(self, number, fault):
        rng, prompt = self.rng, f"{MARK}-prompt {world.passage(number)}"
        tag = self._tag(number, fault, prompt)
        notation = " ".join(rng.choices(STEPS, k=rng.randrange(8)))
        return self._turn(
            tag,
            conversation.history(notation, f"{tag} {prompt}"),
            world.MODELS[(self.number + rng.randrange(2)) % len(world.MODELS)],
            f"{MARK}-agent-{rng.randrange(3)}" if rng.random() < 0.3 else None,
            request_class="auxiliary" if rng.random() < 0.05 else None,
        )


class _Growing(_Session):
    def __init__(self, number, rng):
        super().__init__(number, rng)
        self._model, self._steps = rng.choice(world.MODELS_FOR_GROWING), []
        self._prompt = f"{MARK}-prompt {self._passage(SMALLEST_BODY)}"

    def turn(self, number, fault):
        rng, steps, chance = self.rng, self._steps, self.rng.random()
        if steps and chance < 0.05:  # a rewind
            del steps[rng.randrange(len(steps)) :]
        elif steps and chance < 0.15:  # an edit that moves no byte after it
            at = rng.randrange(len(steps))
            steps[at] = (steps[at][0], self._passage(1000))
        steps.append((rng.choice(STEPS), self._passage(1000)))
        messages = conversation.history(" ".join(word for word, _ in steps), self._prompt)
        for message, (word, passage) in zip(messages[2::2], steps, strict=True):
            message["content"][0]["text" if word == "text" else "content"] = passage
        self.is_busy = True
        return self._turn(self._tag(number, fault, messages), messages, self._model)


class _Codex(_Session):
    def turn(self, number, fault):
        rng, prompt = self.rng, f"{MARK}-prompt {world.passage(number)}"
        tag = self._tag(number, fault, prompt)
        fields = {"model": rng.choice(world.CODEX_MODELS), "stream": rng.random() < 0.8}
        fields |= {"instructions": str(tag), "input": [{"role": "user", "content": prompt}]}
        headers = {"session-id": self.id, "authorization": f"Bearer {world.TOKEN}"}
        if rng.random() < 0.2:
            headers |= {"x-openai-subagent": "review", "thread-id": f"{MARK}-thread"}
        return Turn(tag, RESPONSES, headers, fields, self, "Codex, relayed")


class _Dialogue(_Session):
    """Prompts and their answers, with a rewind or an edit now and then.

    Each prompt holds its turn's tag, so that nothing but the history changes between turns.
    """

    models = world.MODELS_FOR_GROWING

    def __init__(self, number, rng):
        super().__init__(number, rng)
        self._model, self._streams = rng.choice(self.models), rng.random() < 0.8
        self._opening, self._texts = self._passage(rng.choice([100, SMALLEST_BODY])), []

    def turn(self, number, fault):
        rng, texts, chance = self.rng, self._texts, self.rng.random()
        if texts and chance < 0.05:
            del texts[2 * rng.randrange(len(texts) // 2) :]
        elif texts and chance < 0.15:  # The latest answer is the likeliest to be overlooked.
            texts[rng.choice([-1, rng.randrange(len(texts))])] += self._passage(10)
        prompt = self._passage(200) if texts else f"{MARK}-prompt {self._opening}"
        tag = self._tag(number, fault, [*texts, prompt])
        texts.append(f"{tag} {prompt}")
        roles = itertools.cycle(["user", "assistant"])
        messages = [{"role": next(roles), "content": each} for each in texts]
        texts.append(world.answer_to(number))
        self.is_busy = True
        return self._send(tag, messages)

    def _fields(self, **fields):
        return {"model": self._model, "stream": self._streams} | fields


class _Continuing(_Dialogue):
    models = world.MODELS_WITH_SOCKETS

    def _send(self, tag, messages):
        fields = conversation.request(messages, **self._fields())
        headers = conversation.headers(self.id) | self.credential | world.AUTH
        return Turn(tag, MESSAGES, headers, fields, self)


class _ContinuingCodex(_Dialogue):
    models = world.CODEX_MODELS

    def _send(self, tag, messages):
        headers = {"session-id": self.id} | world.AUTH
        return Turn(tag, RESPONSES, headers, self._fields(input=messages), self, "Codex, relayed")


class _Translated(_Dialogue):
    def _headers(self, session_header):
        """An OpenAI key must reach no upstream, and an Anthropic key only Anthropic."""
        is_openai = self._model in world.MODELS_WITHOUT_CLAUDE
        key = f"sk-{world.key('openai')}" if is_openai else f"sk-ant-api-{world.key('caller')}"
        team = self.rng.choice([*world.TEAMS])
        return world.AUTH | {
            session_header: self.id,
            "authorization": f"Bearer {key}",
            "x-team": team,
        }


class _RoutedCodex(_Translated):
    def _send(self, tag, messages):
        headers, fields = self._headers("session-id"), self._fields(input=messages)
        return Turn(tag, RESPONSES, headers, fields, self, "Codex, translated")


class _Chat(_Translated):
    def _send(self, tag, messages):
        headers, fields = self._headers("x-opencode-session-id"), self._fields(messages=messages)
        return Turn(tag, CHAT, headers, fields, self, "a Chat client")


# Sessions are of these kinds in rotation. Its length is prime, so that each meets every model.
_KINDS = [_Codex, _Growing, _Growing, _Continuing, _ContinuingCodex, _RoutedCodex, _Chat]
_KINDS += [_Racing] * (19 - len(_KINDS))


class Traffic:
    def __init__(self, seed, fault_share, skipped_fault):
        self.begun = 0  # turns
        self._seed, self._fault_share = seed, fault_share
        self._faults = [fault for fault in providers.FAULTS if fault != skipped_fault]
        self._rng, self._numbers = random.Random(f"{seed} traffic"), itertools.count()
        self._open = [self._new_session() for _ in range(OPEN_SESSIONS)]

    def _new_session(self):
        number = next(self._numbers)
        kind = _KINDS[number % len(_KINDS)]
        return kind(number, random.Random(f"{self._seed} {number}"))

    def next_turn(self):
        rng, fault = self._rng, ""
        while (session := self._open[at := rng.randrange(OPEN_SESSIONS)]).is_busy:
            pass
        session.turns_left -= 1
        if not session.turns_left:
            self._open[at] = self._new_session()
        if rng.random() < self._fault_share:
            fault = providers.FLOOD if rng.random() < FLOOD_SHARE else rng.choice(self._faults)
        self.begun += 1
        return session.turn(self.begun - 1, fault)
