"""The compressor gives ordinary gzip, and deflates only what it has not seen."""

import gzip
import random
import threading
import zlib

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from shunt_trio.net.compression import Compressor
from tests.bench.sessions import KB, MB, sessions
from tests.support.anthropic_streams import compact
from tests.support.conversation import marked, request, user


async def compress(compressor, body, owner=b"me"):
    return await compressor.gzip([memoryview(body)], owner)


def inflated(member):
    """Inflate what must be exactly one gzip member, with a right checksum and length."""
    inflater = zlib.decompressobj(16 + zlib.MAX_WBITS)
    body = inflater.decompress(member)
    assert inflater.eof and not inflater.unused_data
    return body


def take_total(deflated):
    total = sum(size for size, _ in deflated)
    deflated.clear()
    return total


# Messages repeat these, so that pieces recur in other places and refer back across their cuts.
PASSAGES = [random.Random(seed).randbytes(700).hex() for seed in range(4)]
MISLEADING = {"messages": [{}, {}], "system": "", "tools": [{"input": []}]}
MESSAGES = st.builds(
    lambda passage, times, more: user(passage * times) | more,
    st.sampled_from(PASSAGES),
    st.sampled_from([1, 5, 12, 30]),
    st.sampled_from([{}, {}, {"more": MISLEADING}]),
)
STEPS = st.tuples(
    st.sampled_from(["grow", "grow", "edit", "bookmark", "rewind", "drop", "model", "tools"]),
    st.integers(0, 99),
    MESSAGES,
)


def bodies(messages, steps):
    """Yield the body of a request after each step has changed its conversation."""
    fields = {}
    for step, number, message in steps:
        at = number % len(messages)
        match step:
            case "grow":
                messages = [*messages, message]
            case "edit":
                messages = [*messages[:at], message, *messages[at + 1 :]]
            case "bookmark":
                messages = [*messages[:at], marked(messages[at]), *messages[at + 1 :]]
            case "rewind":
                messages = messages[: at + 1]
            case "drop":
                messages = messages[at:]
            case "model":
                fields["model"] = "m" * number
            case "tools":
                fields["tools"] = [message]
        yield compact(request(messages, **fields))


@settings(max_examples=60)
@given(
    st.lists(MESSAGES, min_size=3, max_size=12),
    st.lists(STEPS, min_size=4, max_size=10),
    st.integers(0, 50_000),
    st.sampled_from([3 * KB, 10 * MB]),
)
async def test_what_is_sent_inflates_to_the_request_as_its_history_grows_changes_and_rewinds(
    messages, steps, split, cache_bytes
):
    compressor = Compressor(cache_bytes)
    for body in bodies(messages, steps):
        parts = [memoryview(body)[:split], memoryview(body)[split:]]
        member = await compressor.gzip(parts, b"me")
        assert inflated(member) == body
        assert compressor.cached_bytes <= cache_bytes
    assert member == await compress(Compressor(), body)


async def test_an_edit_is_noticed_by_every_piece_that_refers_back_to_it():
    # The text repeats every 31 KB, which is nearly as far back as deflate can refer.
    texts = [random.Random(seed).randbytes(490).hex() for seed in range(30)]
    body, compressor = compact(request([user(text) for text in texts * 3])), Compressor()
    await compress(compressor, body)
    for at in range(0, len(body), 2500):
        edited = body[:at] + b"#" + body[at + 1 :]
        assert inflated(await compress(compressor, edited)) == edited


@pytest.mark.parametrize("size", [0, 1, 16 << 10, 32 << 10, (32 << 10) + 1, 3 * MB])
async def test_a_body_that_is_not_json_is_compressed_too(size):
    body = (random.Random(0).randbytes(5000) * 1000)[:size]
    assert inflated(await compress(Compressor(), body)) == body


@pytest.fixture(scope="module")
def turns():
    return [turn.body for turn in next(sessions(400 * KB))]


async def test_a_following_turn_deflates_little_and_is_nearly_as_small_as_plain_gzip(
    turns, deflated
):
    compressor = Compressor()
    await compress(compressor, turns[0])
    assert take_total(deflated) == len(turns[0])
    for body in turns[1:]:
        member = await compress(compressor, body)
        assert take_total(deflated) < 45 * KB
    assert len(member) < 1.04 * len(gzip.compress(body, 6))


async def test_a_change_of_tier_with_an_early_bookmark_deflates_little(turns, deflated):
    compressor = Compressor()
    await compress(compressor, turns[0])
    take_total(deflated)
    moved = turns[1].replace(b"claude-auto", b"claude-opus-5-6", 1)
    moved = moved.replace(b'"tool_result",', b'"tool_result","cache_control":{"type":"x"},', 1)
    assert inflated(await compress(compressor, moved)) == moved
    assert take_total(deflated) < 90 * KB


async def test_one_caller_gains_nothing_from_what_another_has_sent(turns, deflated):
    compressor = Compressor()
    await compress(compressor, turns[0], b"me")
    take_total(deflated)
    await compress(compressor, turns[0], b"a guest")
    assert take_total(deflated) == len(turns[0])


async def test_histories_that_are_new_are_deflated_off_the_event_loop(turns, deflated):
    compressor = Compressor(100 * KB)  # so small that they evict each other's pieces meanwhile

    async def check(body):
        assert inflated(await compress(compressor, body)) == body

    async with trio.open_nursery() as nursery:
        for body in turns[:3]:
            nursery.start_soon(check, body)
    assert deflated and threading.current_thread() not in [thread for _, thread in deflated]
