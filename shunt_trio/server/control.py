"""The endpoints by which clients and commands steer the gateway: `/hooks`, `/pin` and `/stop`."""

import codecs
import time
from contextlib import suppress
from typing import Annotated, Literal, TypeVar

import msgspec
import trio
from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from shunt_trio import clock
from shunt_trio.config.routers import ModelId, public_id
from shunt_trio.cost.prices import Payer
from shunt_trio.cost.prompt_cache import input_cost
from shunt_trio.ledger import finding
from shunt_trio.ledger.sessions import Session
from shunt_trio.report import words
from shunt_trio.routing.base import Key, Tier, whole_session
from shunt_trio.routing.state import HAND_PIN_IDLE_SECONDS, HandPin
from shunt_trio.routing.state.projects import lineage
from shunt_trio.server.exchange import Exchange
from shunt_trio.server.gateway import Gateway
from shunt_trio.text import counted, dollars, duration, printable
from shunt_trio.wire.hints import Hints, digest
from shunt_trio.wire.message import string
from shunt_trio.wire.rawjson import ABSENT, UNREADABLE, mend_surrogates, raw, view
from shunt_trio.wire.response import ApiError, Response
from shunt_trio.wire.stop import StopRequest

T = TypeVar("T")

MAX_HOOK_BYTES = 4 << 20  # a hook's input holds the user's prompt, which is not read
MAX_COMMAND_BYTES = 16 << 10
SESSIONS_NAMED = 5  # the most sessions to name while a restart waits for them

_Object = dict[str, Raw]


class SessionInfo(Struct):
    """The fields that the gateway reads of Claude Code's input to a hook or the status line."""

    session_id: Raw = ABSENT
    session_name: Raw = ABSENT
    cwd: Raw = ABSENT
    model: Raw = ABSENT
    workspace: Raw = ABSENT
    hook_event_name: Raw = ABSENT
    permission_mode: Raw = ABSENT


class _PinRequest(Struct, forbid_unknown_fields=True):
    """The body of `POST /pin`."""

    tier: Literal["capable", "efficient", "auto"]
    session: str = ""  # the start of an id, or a project
    session_id: str = ""  # a whole one, of a session that may have had no turn yet
    folder: str = ""
    project: bool = False  # the pin is for `folder`, and not for one session
    seconds: Annotated[float, Meta(gt=0, le=400 * 86_400)] | None = None


async def read_session_info(exchange: Exchange, max_bytes: int) -> SessionInfo:
    """Read a request's body as `SessionInfo`. A body that is not valid gives empty fields."""
    body = await exchange.read_body(max_bytes, lambda size: None)
    body = body.removeprefix(codecs.BOM_UTF8)
    return view(body, SessionInfo) or view(mend_surrogates(body), SessionInfo) or SessionInfo()


def learn_names(gateway: Gateway, info: SessionInfo) -> bytes:
    """Remember a session's title, model and folder, as the client reports them in `info`.

    Returns the digest of the session's id, or empty bytes if `info` has no id.
    """
    session_id = string(info.session_id).encode().strip()
    if not session_id:
        return b""
    key = digest(session_id)
    session = gateway.ledger.session(key)
    before = replace(session.names)
    session.know_as(session_id)
    session.ended_at = clock.now() if string(info.hook_event_name) == "SessionEnd" else None
    session.title = printable(string(info.session_name)) or session.title
    session.model = printable(public_id(_member(info.model, "id"))) or session.model
    # `cwd` follows the agent's `cd`, so it counts only while nothing better is known.
    project, cwd = _member(info.workspace, "project_dir"), string(info.cwd)
    if project or (cwd and not session.names.project):
        session.place_in(project or cwd)
    known = gateway.state.folders.get(whole_session(key))
    folders = lineage(project) or known or lineage(cwd)
    if folders and folders != known:
        gateway.state.folders.put(whole_session(key), folders)
        gateway.saving.changed(whole_session(key))
    if session.names != before:
        gateway.saving.named(key)
    return key


def learn_folder(gateway: Gateway, hints: Hints) -> None:
    """Remember the project of an agent that has no hooks, and names its folder in its history."""
    if hints.session and not gateway.state.folders.get(whole_session(hints.session)):
        session_id = raw(hints.session_id.decode(errors="replace"))
        learn_names(gateway, SessionInfo(session_id, cwd=raw(hints.folder)))


def _member(holder: Raw, name: str) -> str:
    """Return a string out of a JSON object, or "" if it has no such string."""
    return string((view(holder, _Object) or {}).get(name, ABSENT))


async def hooks(gateway: Gateway, exchange: Exchange) -> None:
    """Take note of a Claude Code hook: the session's names, plan mode, or the session's end.

    The answer is always `{}`, even to bad input, so that Claude Code goes on.
    """
    with suppress(ApiError):
        info = await read_session_info(exchange, MAX_HOOK_BYTES)
        session = learn_names(gateway, info)
        if session:
            event = string(info.hook_event_name)
            if event == "UserPromptSubmit":
                is_planning = string(info.permission_mode) == "plan"
                gateway.state.plan_mode.put(whole_session(session), is_planning)
            elif event == "SessionEnd":
                gateway.keep_warm.session_ended(session)
    await exchange.respond(Response.json({}))


async def read_command(exchange: Exchange, shape: type[T], verb: str) -> T:
    """Return the request's JSON body as a `shape`, or raise a 400 that says what is wrong."""
    body = await exchange.read_body(MAX_COMMAND_BYTES, lambda size: None)
    try:
        return msgspec.json.decode(body, type=shape)
    except UNREADABLE as error:
        raise ApiError(400, f"not a request to {verb}: {error}") from None


async def stop(gateway: Gateway, exchange: Exchange) -> None:
    """Take the owner's request to stop, from `shunt stop` or `shunt restart`."""
    gateway.visitor(exchange).require_owner()
    asked = await read_command(exchange, StopRequest, "stop")
    gateway.shutdown.ask(asked)
    with trio.CancelScope(shield=True):  # a stop at once cuts every other request short
        await exchange.respond(Response.json({}))


def describe_running(gateway: Gateway) -> str:
    """Return a few words for the requests in progress, or "" if there are none."""
    if not gateway.running:
        return "a request to finish" if gateway.slots.in_use else ""
    keys = (each.turn.hints.session for each in gateway.running.values())
    sessions = filter(None, map(gateway.ledger.sessions.get, keys))
    distinct = list(dict.fromkeys(each.label for each in sessions))
    labels = ", ".join(distinct[:SESSIONS_NAMED])
    turns = counted(len(gateway.running), "turn")
    return f"{turns} ({labels})" if labels else turns


async def pin(gateway: Gateway, exchange: Exchange) -> None:
    """Pin a session or a project to a tier, or hand it back to its router."""
    asked = await read_command(exchange, _PinRequest, "pin")
    if asked.project:
        gateway.visitor(exchange).require_owner()
        chosen = None if asked.tier == "auto" else Tier(asked.tier)
        message = gateway.project_pins.set(asked.folder, chosen)
        await exchange.respond(Response.json({"message": message}))
    else:
        await exchange.respond(_pin_session(gateway, asked))


def _pin_session(gateway: Gateway, asked: _PinRequest) -> Response:
    """Set or clear one session's pin, and return a response that says what will change."""
    key = _session_to_pin(gateway, asked)
    session, now, pins = gateway.ledger.sessions[key], clock.now(), gateway.state.hand_pins
    if asked.tier == "auto":
        pins.drop(whole_session(key))
        message = f"{session.label} is routed automatically again."
        project = gateway.state.project_pin(key)
        if project and project.tier:
            message = (
                f"{session.label} has no pin of its own now, but {printable(project.folder, 500)}"
                f" is pinned to {project.tier}. `shunt pin auto --project` ends that."
            )
    else:
        tier, until = Tier(asked.tier), asked.seconds and now + asked.seconds
        lasting = f" for {duration(asked.seconds)}" if asked.seconds else ""
        name = words.common_names(gateway.tier_names(), session.model)[tier]
        effect = _describe_move(gateway, key, tier)
        message = f"{session.label} is pinned to {name}{lasting}. {effect}"
        pins.put(whole_session(key), HandPin(tier, now, until))
    gateway.saving.changed(whole_session(key))
    return Response.json({"id": session.id, "message": message.strip()})


def _session_to_pin(gateway: Gateway, asked: _PinRequest) -> bytes:
    """Return the key of the session that a request to pin means."""
    wanted = asked.session.strip()
    if not wanted:
        key = learn_names(gateway, SessionInfo(raw(asked.session_id)))
        if key:
            return key
    return find_session(gateway, wanted, asked.folder)


def find_session(gateway: Gateway, wanted: str, folder: str = "") -> bytes:
    """Return the key of the one session that the user means, or raise a 404 that lists some."""
    sessions, in_use = gateway.ledger.sessions, sessions_in_use(gateway)
    matches = finding.matching(sessions, in_use, wanted, folder)
    if len(matches) == 1:
        return matches[0]
    if not matches and finding.matching(sessions, sessions, wanted, folder):
        raise ApiError(404, finding.why_none_in_use(list(in_use.values()), wanted))
    matched = [sessions[key] for key in matches]
    raise ApiError(404, finding.why_not_one(matched, list(in_use.values()), wanted))


def sessions_in_use(gateway: Gateway) -> dict[bytes, Session]:
    """Return the sessions that have not ended, and have not been idle for a day."""
    return {key: each for key, each in gateway.ledger.sessions.items() if _is_recent(each)}


def _is_recent(session: Session) -> bool:
    """Return whether a session has not ended, nor been idle for `HAND_PIN_IDLE_SECONDS`."""
    if session.ended_at is not None:
        return False
    return not session.timeline or time.time() - session.timeline[-1].at < HAND_PIN_IDLE_SECONDS


def _price(amount: float | None) -> str:
    """Format an amount in dollars with two decimals, or with four if it is under a cent."""
    return dollars(amount, 2 if amount is None or amount >= 0.01 else 4)


def _describe_move(gateway: Gateway, key: bytes, tier: Tier) -> str:
    """Return a sentence on what pinning a session to `tier` does to its next turn's cost."""
    config, session = gateway.runtime.config, gateway.ledger.sessions[key]
    tiers = gateway.runtime.dispatcher.tiers(session.model)
    if tiers is None:
        why = f"It uses {session.model}, which has no tiers, so nothing changes until /model does."
        return why if session.latest else ""
    conversation = gateway.state.conversations.get(Key(session.model, key))
    target = tier.of(tiers)
    if conversation is None or not conversation.cache.latest:
        return "That holds from its next turn."
    if conversation.last_target == target:
        return "It is there already, so this costs nothing."
    cache, now = conversation.cache, clock.now()

    def next_input_cost(model: ModelId) -> float | None:
        backend = config.chain(model)[0]
        return input_cost(backend, cache.size, cache.last_tokens(backend, now), cache.life)

    there, here = next_input_cost(target), next_input_cost(tiers.other(target))
    is_subscriber = session.latest and session.latest.payer is Payer.SUBSCRIPTION
    return (
        f"There, the {cache.size:,} tokens so far will cost about {_price(there)} on the"
        f" next turn, against {_price(here)} if it stayed"
        + (" (list prices; your subscription pays)." if is_subscriber else ".")
    )
