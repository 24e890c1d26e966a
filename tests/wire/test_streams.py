"""What the relay makes of a stream does not depend on how the stream was cut."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shunt_trio.wire import sse
from shunt_trio.wire.monitor import Ending, Monitor
from tests.support.anthropic_streams import frames, message

ENDINGS = [b"\n", b"\r\n", b"\r"]
TEXT = "é😀\u2028\u0085 event: error"
FRAMES = frames(message(TEXT, "backend", {"input_tokens": 7, "output_tokens": 9}), piece=30)


def relay(chunks, model=None):
    tap = Monitor(model)
    return [*map(tap.feed, chunks), tap.end("cut")], tap


def cut(data, points):
    edges = [0, *sorted(point % (len(data) + 1) for point in points), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


@pytest.mark.parametrize("ending", ENDINGS)
def test_any_one_cut_gives_the_same_bytes_in_whole_frames(ending):
    spelled = [frame.replace(b"\n", ending) for frame in [b": hello\n\n", *FRAMES]]
    stream = b"".join(spelled)
    whole = {0, *itertools.accumulate(map(len, spelled))}
    for chunks in [*(cut(stream, [at]) for at in range(len(stream))), cut(stream, range(9999))]:
        pieces, tap = relay(chunks, "visible")
        assert b"".join(pieces) == stream.replace(b"backend", b"visible")
        assert set(itertools.accumulate(map(len, pieces))) <= whole
        assert (tap.ending, tap.usage.input, tap.usage.output) == (Ending.COMPLETED, 7, 9)


PIECES = [*ENDINGS, b"\n\n", b"\r\n\r\n", b"data: {}", b"event: error", b"event:", b":", b"\xff"]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES + FRAMES)), st.lists(st.integers(0, 9999)))
def test_even_garbage_gives_the_same_bytes_wherever_it_is_cut(pieces, points):
    stream = b"".join(pieces)
    whole, tap = relay([stream], "asked")
    for chunks in (cut(stream, points), pieces):
        parts, other = relay(chunks, "asked")
        assert b"".join(parts) == b"".join(whole)
        assert (other.ending, other.usage) == (tap.ending, tap.usage)


def test_only_cr_and_lf_end_a_line():
    deltas = [json.loads(data) for name, data in sse.parse(b"".join(FRAMES)) if b"k_delta" in name]
    assert [each["delta"]["text"] for each in deltas] == [TEXT]


def test_a_message_start_on_several_data_lines_is_renamed():
    start = b'event: message_start\ndata: {"message": {\ndata: "model": "backend"}}\n\n'
    [(_, data)] = sse.parse(Monitor("asked").feed(start))
    assert json.loads(data) == {"message": {"model": "asked"}}


def test_a_first_frame_over_64_kib_passes_as_it_is():
    start = FRAMES[0].replace(b'"role"', b'"pad":"%b","role"' % (b"x" * (64 << 10)))
    assert Monitor("asked").feed(start) == start


def test_a_frame_without_end_is_bounded():
    with pytest.raises(sse.FrameTooLarge):
        relay([b"x" * (1 << 20)] * 17)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_frame_that_repeats_its_name_is_read_once_and_those_after_it_too(ending):
    repetitive = b"event: message_delta\n" * 200_000 + b"\n"
    stream = b"".join([repetitive, *FRAMES]).replace(b"\n", ending)
    pieces, tap = relay([stream])
    assert (b"".join(pieces), tap.ending, tap.usage.output) == (stream, Ending.COMPLETED, 9)
