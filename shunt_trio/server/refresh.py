"""One refresh of a prompt cache: its request, its sending, and its row in the ledger.

A refresh is the last accepted request again, with `max_tokens: 0` and no stream. The API then reads
the cached prompt, which renews it, and writes no answer.
"""

import time
from enum import Enum, auto

import trio
from msgspec import Raw, Struct
from msgspec.structs import replace

from shunt_trio.config.resolved import Config
from shunt_trio.cost.prices import Payer
from shunt_trio.ledger.rows import CallBill, LedgerRow, Purpose, Subtotal, TimelineEntry
from shunt_trio.routing.base import Key
from shunt_trio.text import printable
from shunt_trio.upstream.apis import RESENT_API
from shunt_trio.upstream.call import Attempt, Attempted, Call
from shunt_trio.upstream.failures import Failure, Kind
from shunt_trio.upstream.sender import Sender
from shunt_trio.wire.rawjson import members, view
from shunt_trio.wire.request import Request
from shunt_trio.wire.usage import Usage

REFRESH_SECONDS = 60
MAX_ANSWER_BYTES = 1 << 20


class Result(Enum):
    """How a refresh went."""

    HIT = auto()
    TRY_AGAIN = auto()  # an error that may pass
    REFUSED = auto()  # for this credential or this prompt, which says nothing of other refreshes
    MISSED = auto()  # the backend does not treat refreshes as it should


class Refreshed(Struct, frozen=True):
    """The outcome of one refresh, with what it used."""

    result: Result
    status: int
    usage: Usage = Usage()
    how: str = ""  # how it missed, in words
    retry_in: float | None = None  # seconds, if the upstream has said when it will be back


class _Options(Struct):
    type: str = ""
    format: Raw = Raw()


def as_refresh(attempt: Attempted) -> Request | None:
    """Return the refresh for an accepted request, or None if the API would refuse it."""
    assert attempt.sent
    request = Request(members(b"".join(attempt.sent.body)))
    thinking, choice, output = (
        view(request.raw(name), _Options) or _Options()
        for name in ("thinking", "tool_choice", "output_config")
    )
    is_refused = thinking.type == "enabled" or choice.type in ("any", "tool") or output.format
    if is_refused or request.fields.keys() & {"compaction", "thread"}:
        return None
    return request.replace(max_tokens=0, stream=None)


def unanswered(tokens: int) -> Refreshed:
    """Return the end of a refresh that got no answer in time. Its read is likely to be billed."""
    return Refreshed(Result.TRY_AGAIN, 504, Usage(cache_read=tokens, is_estimate=True))


async def send(
    sender: Sender,
    config: Config,
    last: Attempted,
    request: Request,
    tokens: int,
    *,
    may_gzip: bool,
) -> Refreshed:
    """Send `request` to where `last` went, with the same headers and key, to read `tokens`.

    As with a turn, a refusal that may be about gzip is followed by one uncompressed attempt.
    """
    assert last.sent
    attempt = Attempt(last.backend, last.account, may_gzip=may_gzip)
    refreshed = unanswered(tokens)
    with trio.move_on_after(REFRESH_SECONDS):
        async with trio.open_nursery() as nursery:
            call = Call(
                config,
                last.model,
                request,
                last.sent.headers,
                last.sent.path,
                [],
                nursery,
                max_bytes=MAX_ANSWER_BYTES,
                owner=last.owner,
            )
            async with sender.send(RESENT_API, call, attempt) as reply:
                if reply.failure:
                    refreshed = _by_failure(reply.failure, tokens)
                else:
                    refreshed = _by_usage(reply.usage or Usage())
        if reply.failure and reply.failure.may_be_about_gzip:
            refreshed = unanswered(tokens)  # This stands if the time runs out meanwhile.
            refreshed = await send(sender, config, last, request, tokens, may_gzip=False)
    return refreshed


def _by_failure(failure: Failure, tokens: int) -> Refreshed:
    """Return the end of a refresh that got no usable answer."""
    if failure.is_paid_for or failure.kind is Kind.TIMEOUT:
        return replace(unanswered(tokens), status=failure.status)
    if failure.may_pass:
        return Refreshed(Result.TRY_AGAIN, failure.status, retry_in=failure.retry_in)
    # The same request was accepted as a turn, so it is the refresh that is objected to.
    if failure.kind in (Kind.INVALID, Kind.NOT_FOUND):
        how = f"was refused with status {failure.status}"
        return Refreshed(Result.MISSED, failure.status, how=how)
    return Refreshed(Result.REFUSED, failure.status)


def _by_usage(usage: Usage) -> Refreshed:
    """Return the end of a refresh that was answered. It has hit if it did nothing but read."""
    if usage.output:  # A proxy may take `max_tokens: 0` for no limit.
        return Refreshed(Result.MISSED, 200, usage, "was answered in full")
    if usage.cache_creation or not usage.cache_read:
        return Refreshed(Result.MISSED, 200, usage, "found no cache to read")
    return Refreshed(Result.HIT, 200, usage)


def row_for(config: Config, key: Key, last: Attempted, refreshed: Refreshed) -> LedgerRow:
    """Return the ledger's row for a refresh of the conversation `key`."""
    backend = last.backend
    model, account = printable(backend.model), last.account_name
    usage = replace(refreshed.usage, cache_creation_1h=refreshed.usage.cache_creation_1h or 0)
    bill = CallBill(Purpose.REFRESH, model, backend.upstream.name, account, Payer.KEY, usage)
    subtotal = Subtotal(is_refresh=True)
    subtotal.take_amounts([bill.priced(config)])
    subtotal.baseline = subtotal.cost  # Otherwise it would count against routing's saving.
    entry = TimelineEntry(
        n=0,
        at=round(time.time(), 1),
        target=model,
        status=refreshed.status,
        prompt=usage.prompt,
        output=usage.output,
        cost=subtotal.cost,
        baseline=subtotal.baseline,
        estimated=usage.is_estimate,
        cache_read=usage.cache_read,
        cache_write=usage.cache_creation,
    )
    return LedgerRow(key.session, printable(key.model), False, entry, subtotal, [bill])
