"""What must hold of a gateway once the load has stopped."""

import json
from contextlib import ExitStack, closing

import trio

from shunt_trio.net.transport import MAX_IDLE_CONNECTIONS
from shunt_trio.upstream.websocket.pool import MAX_SOCKETS
from tests.soak import providers, world
from tests.soak.books import Sent, session_id
from tests.soak.gateway import PATIENCE, until
from tests.support import conversation

_PAGES = ("/", "/health", "/routes", "/v1/models", "/status", "/metrics", "/ui")
_SESSION = 99_999_999  # one that the traffic never gets to
_CHUNK = 1 << 20
_LOGIN_FILES = {f"{name}.{end}" for name in world.ACCOUNTS for end in ("json", "lock", "draft")}


async def check_nothing_is_stuck(soak, files_at_start):
    """The sockets are closed, and every byte of the buffer and every slot can be had again."""
    gateway = soak.gateway
    most = files_at_start + MAX_IDLE_CONNECTIONS + MAX_SOCKETS
    await until(lambda: gateway.open_files() <= most, "the gateway to close its sockets")
    await _until_no_turn_runs(gateway)
    # It is refused only once it has been read, and is no turn.
    status = (await gateway.ask("POST", "/v1/messages", b" " * world.MAX_BYTES)).status
    if status != 400:
        soak.findings.fault("a part of the buffer is stuck", f"status {status}")
    with ExitStack() as streams, trio.fail_after(PATIENCE):
        statuses = [await _hold_slot(soak, streams) for _ in range(world.SLOTS + 1)]
    if statuses != [200] * world.SLOTS + [503]:
        soak.findings.fault("a slot is stuck", statuses)
    await _until_no_turn_runs(gateway)


async def _hold_slot(soak, streams):
    gateway, number = soak.gateway, soak.traffic.begun
    soak.traffic.begun += 1
    tag = world.Tag(_SESSION, number, 0, providers.WAIT)
    body = json.dumps(conversation.request([conversation.user(str(tag))], "pooled")).encode()
    headers = conversation.headers(session_id(tag.session)) | world.AUTH
    connection, began = streams.enter_context(closing(await gateway.connect())), gateway.now()
    await connection.request("POST", "/v1/messages", headers, body)
    if (status := (await connection.read_head()).status) == 200:
        soak.books.add(tag.session, Sent(number, began, gateway.now(), True, was_left=True))
    return status


async def _until_no_turn_runs(gateway):
    with trio.fail_after(PATIENCE):
        while (await gateway.status())["running"]:  # noqa: ASYNC110
            await trio.sleep(0.05)


async def check_pages(gateway, findings):
    for path in _PAGES:
        response = await gateway.ask("GET", path)
        if response.status != 200 or _has_secret(response.body):
            findings.fault(f"{path} failed or told a secret", f"status {response.status}")


def check_files(gateway, findings):
    """Call when it has stopped."""
    for path in (gateway.home / ".local").rglob("*"):
        if path.is_file() and path != gateway.store_path and path.name not in _LOGIN_FILES:
            findings.fault("a file was left behind", path)
    with gateway.store_path.open("rb") as store:
        text = b""
        while chunk := store.read(_CHUNK):
            if _has_secret(text := text[-100:] + chunk):
                findings.fault("the store holds a secret", f"before byte {store.tell()}")


def _has_secret(data):
    return any(secret.encode() in data for secret in world.SECRETS)
