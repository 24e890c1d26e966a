"""A client may gzip its request."""

import gzip
import json
import random
import tracemalloc

import pytest

from tests.support import configs
from tests.support.conversation import headers, request, user
from tests.support.gateway import gateway_with

LIMIT = 1 << 20
CONFIG = configs.table("[server]", limits={"max_request_bytes": LIMIT})
# Long enough, and mixed enough, to be inflated in several steps of either kind.
TEXT = random.Random(0).randbytes(100_000).hex() + "a" * 600_000
BODY = json.dumps(request([user(TEXT)], model=configs.OPUS)).encode()
GZIPPED = gzip.compress(BODY, 1)


async def post(body, coding="gzip"):
    shunt, upstream = gateway_with(CONFIG)
    received = await shunt.turn(body, headers() | {"content-encoding": coding})
    assert shunt.gateway.buffers.in_use == 0
    return received, upstream


@pytest.mark.parametrize(
    ("coding", "sent"),
    [
        ("gzip", GZIPPED),
        ("X-GZIP", GZIPPED),
        ("gzip", gzip.compress(BODY[:99]) + gzip.compress(BODY[99:], 1)),
        ("identity", BODY),
    ],
    ids=["gzip", "its other name", "two members", "identity"],
)
async def test_a_gzipped_request_is_served_like_the_same_one_uncompressed(coding, sent):
    received, upstream = await post(sent, coding)
    assert (received.status, upstream.seen[0].body) == (200, BODY)


@pytest.mark.parametrize("coding", ["br", "zstd", "deflate", "gzip, br"])
async def test_any_other_coding_gets_a_415_that_names_it(coding):
    received, upstream = await post(GZIPPED, coding)
    assert (received.status, upstream.seen) == (415, [])
    assert f"`{coding}`" in received.json()["error"]["message"]


@pytest.mark.parametrize(
    "sent",
    [b"", BODY, GZIPPED[:-1], GZIPPED[:5000], GZIPPED[:-8] + bytes(8), GZIPPED + b"more"],
    ids=["empty", "not gzip", "cut at the end", "cut early", "a wrong checksum", "more after it"],
)
async def test_damaged_gzip_gets_a_400_that_says_so(sent):
    received, upstream = await post(sent)
    assert (received.status, upstream.seen) == (400, [])
    assert "not valid gzip" in received.json()["error"]["message"]


async def test_a_body_of_very_many_empty_members_is_refused():
    received, upstream = await post(gzip.compress(b"") * 5000 + GZIPPED)
    assert (received.status, upstream.seen) == (400, [])
    assert "4096 gzip members" in received.json()["error"]["message"]


async def test_a_body_that_inflates_past_the_limit_is_refused_before_it_is_all_inflated():
    bomb = gzip.compress(bytes(30 * LIMIT), 1)
    tracemalloc.start()
    try:
        received, _ = await post(bomb)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert received.status == 413
    assert peak < 10 * LIMIT
