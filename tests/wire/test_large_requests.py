import pytest

from shunt_trio.wire.rawjson import encode, encode_large
from shunt_trio.wire.request import MAX_VALUES, Request
from shunt_trio.wire.response import ApiError


@pytest.mark.parametrize("size", [10, 1_000_000])
def test_the_parts_of_an_edited_request_make_up_its_body(size):
    body = b'{"model":"a","messages":[ "%b" ],"q\\"":1.50}' % (b"x" * size)
    edited = Request.parse(body).replace(model="b")
    assert b"".join(edited.parts()) == edited.body == body.replace(b'"a"', b'"b"')


def test_punctuation_inside_a_string_is_no_value():
    body = b'{"model":"a","system":"%b"}' % (b'[{\\",' * MAX_VALUES)
    assert Request.parse(body).model == "a"


@pytest.mark.parametrize("about", [0, 9 << 20, 20 << 20])
def test_a_large_value_encodes_alike_whatever_size_was_expected(about):
    value = ["x" * (10 << 20), 1]
    assert encode_large(value, about) == encode(value)


@pytest.mark.parametrize("tiny", [b"{}", b"0", b'""', b'{"type":"text"}', b'["\\""]'])
def test_a_few_megabytes_of_tiny_blocks_are_refused(tiny):
    blocks = b",".join([tiny] * ((4_000_000 // (len(tiny) + 1)) + 100))
    with pytest.raises(ApiError, match="too many values"):
        Request.parse(b'{"model":"a","messages":[{"role":"user","content":[%b]}]}' % blocks)
