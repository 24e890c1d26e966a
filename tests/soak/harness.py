"""Mixed traffic through a real gateway while upstreams misbehave, clients vanish and the config
is rewritten. What each turn asks for follows from the seed; their interleaving does not."""

import json
import random
import resource
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

import httpx
import trio

from shunt_trio.net.transport import MAX_IDLE_CONNECTIONS
from shunt_trio.wire import sse
from tests.soak import world
from tests.support import conversation
from tests.support.process import PATIENCE, run_shunt
from tests.support.upstream import Upstream

MEMORY_CAP = 512 << 20
WORKERS = 32
STEPS = ["Read", "Edit", "Bash", "Bash!", "Read+Grep", "Bash!+Bash!", "text"]
AUTH = {"x-api-key": world.CALLER_KEY, "x-shunt-token": world.TOKEN}


class Soak:
    def __init__(self, *, turns, sessions, reloads, seed, fault_share, flood_share):
        self.turns, self.sessions, self.reloads, self.seed = turns, sessions, reloads, seed
        self.fault_share, self.flood_share = fault_share, flood_share
        self.outcomes = Counter()
        self.samples = []  # of (turns done, resident MB, open files)
        self._numbers = iter(range(turns))

    async def run(self, home):
        self.providers = {name: world.Provider(name, self.seed) for name in world.NAMES}
        async with trio.open_nursery() as servers:
            self.upstreams = {
                name: await servers.start(Upstream(provider).serve)
                for name, provider in self.providers.items()
            }
            env = {"SHUNT_CLIENT_TOKENS": f"soak:{world.TOKEN}"}
            async with run_shunt(home, self._config(0), env) as self.shunt:
                resource.prlimit(self.shunt.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
                files_at_rest = self._open_files()
                async with trio.open_nursery() as load:
                    load.start_soon(self._rewrite_config)
                    for _ in range(WORKERS):
                        load.start_soon(self._work)
                await self._check_nothing_is_stuck(files_at_rest)
                await self._check_nothing_leaked()
                await self._check_no_task_outlives_its_request()
            servers.cancel_scope.cancel()

    def _config(self, edition):
        return world.config({name: up.url for name, up in self.upstreams.items()}, edition)

    def _open_files(self):
        return len(list(Path(f"/proc/{self.shunt.pid}/fd").iterdir()))

    def _sample(self, done):
        pages = int(Path(f"/proc/{self.shunt.pid}/statm").read_text().split()[1])
        self.samples.append((done, pages * resource.getpagesize() / 1e6, self._open_files()))

    async def _rewrite_config(self):
        path, draft = self.shunt.config_path, self.shunt.config_path.with_name("draft")
        for edition in range(1, self.reloads + 1):
            while self.outcomes.total() < (edition - 1) * self.turns / self.reloads:  # noqa: ASYNC110
                await trio.sleep(0.02)
            seen = len(self.shunt.log)
            if edition % 5 == 1:
                path.write_text(self._config(edition).replace('"api_key"', f'"{world.MARK}"'))
                await self.shunt.logged("config refused", seen)
            draft.write_text(self._config(edition))
            draft.replace(path)
            await self.shunt.logged("config reloaded", seen)

    def _client(self):
        return httpx.AsyncClient(
            base_url=self.shunt.url, trust_env=False, verify=False, timeout=PATIENCE, headers=AUTH
        )

    async def _work(self):
        async with self._client() as http:
            for number in self._numbers:
                if number % max(self.turns // 20, 1) == 0:
                    self._sample(number)
                for upstream in self.upstreams.values():
                    upstream.seen.clear()
                outcome = await self._take_turn(http, number)
                self.outcomes[outcome] += 1

    async def _take_turn(self, http, number):
        rng = random.Random(f"{self.seed} {number}")
        session = number // (self.turns // self.sessions)
        model = world.MODELS[(session + rng.randrange(2)) % len(world.MODELS)]
        fault = None
        if rng.random() < self.fault_share:
            others = [name for name in world.FAULTS if name != "flood"]
            fault = "flood" if rng.random() < self.flood_share else rng.choice(others)
        messages = conversation.history(
            " ".join(rng.choices(STEPS, k=rng.randrange(8))),
            f"{world.MARK}-prompt {f'fault-{fault}' if fault else ''}",
        )
        body = conversation.request(messages, model, stream=rng.random() < 0.8)
        headers = (
            conversation.headers(
                f"{session:08}-{world.MARK}-session",
                f"{world.MARK}-agent-{rng.randrange(3)}" if rng.random() < 0.3 else None,
                request_class="auxiliary" if rng.random() < 0.05 else None,
            )
            | AUTH
        )
        manner = rng.random() / self.fault_share
        with trio.move_on_after(rng.uniform(0, 0.05) if manner < 0.2 else float("inf")):
            async with http.stream("POST", "/v1/messages", json=body, headers=headers) as response:
                if manner < 0.3:
                    await trio.sleep(rng.uniform(0, 0.3))  # without reading
                    return "client stopped reading"
                await response.aread()
            outcome = _outcome(response, body, fault)
            assert fault or outcome == "whole answer", (number, model, response.text)
            return outcome
        return "client vanished"

    async def _check_nothing_is_stuck(self, files_at_rest):
        """Every slot and every byte of the buffer can be had again, and the sockets are closed."""
        with trio.fail_after(PATIENCE):
            while self._open_files() > files_at_rest + MAX_IDLE_CONNECTIONS:  # noqa: ASYNC110
                await trio.sleep(0.05)
        self._sample(self.turns)
        await trio.sleep(0.5)  # for the gateway to notice the last clients leave
        body = json.dumps({"model": "claude-noop"}).encode().ljust(world.MAX_BYTES)
        http = self.shunt.http
        assert (await http.post("/v1/messages", content=body, headers=AUTH)).status_code == 200
        waiting = conversation.request([conversation.user("fault-wait")], "pooled")
        async with AsyncExitStack() as streams:
            statuses = []
            for _ in range(world.SLOTS + 1):
                stream = http.stream("POST", "/v1/messages", json=waiting, headers=AUTH)
                statuses.append((await streams.enter_async_context(stream)).status_code)
        assert statuses == [200] * world.SLOTS + [503]

    async def _check_nothing_leaked(self):
        http = self.shunt.http
        asked = {"session_id": f"{self.sessions - 1:08}-{world.MARK}-session"}
        shown = [await http.post("/statusline", json=asked, headers=AUTH)]
        for path in ("/", "/health", "/routes", "/v1/models", "/status", "/metrics", "/ui"):
            shown.append(await http.get(path, headers=AUTH))
        for response in shown:
            assert world.MARK not in response.raise_for_status().text, response.url
        assert [provider.leaks for provider in self.providers.values()] == [[]] * len(world.NAMES)
        stored = self.shunt.config_path.parent.glob(".local/state/shunt/*")
        assert not any(world.MARK.encode() in path.read_bytes() for path in stored)
        alarming = (world.MARK, "a fault in the gateway", "a connection failed", "Traceback")
        assert [line for line in self.shunt.log if any(a in line for a in alarming)] == []

    async def _check_no_task_outlives_its_request(self):
        """Shutdown waits an hour for any that does."""
        self.shunt.process.terminate()
        with trio.fail_after(PATIENCE):
            assert await self.shunt.process.wait() == 0


def _outcome(response, body, fault):
    """Fails unless the response is a whole answer or a well-formed error."""
    assert world.MARK not in str(response.headers.raw)
    if response.status_code != 200:
        return _error(response.json(), f"status {response.status_code}")
    if body["stream"]:
        events = list(sse.parse(response.content))
        if events[-1][0] == b"error":
            return _error(json.loads(events[-1][1]), "error event")
        assert events[-1][0] == b"message_stop", (fault, response.content[-500:])
        parsed = [json.loads(data) for name, data in events if name != b"ping"]
        message, parts = parsed[0]["message"], [event.get("delta", {}) for event in parsed]
    else:
        message = response.json()
        parts = message["content"]
    assert message["model"] == body["model"]
    said = "".join(part.get("text", "") for part in parts)
    assert said == ("" if body["model"] == "claude-noop" else world.ANSWER), (fault, said)
    return "whole answer"


def _error(envelope, outcome):
    assert envelope["type"] == "error"
    assert envelope["error"]["type"]
    assert world.MARK not in envelope["error"]["message"], envelope
    return outcome
