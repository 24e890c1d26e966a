import json

import pytest

from shunt_trio.upstream.failures import meant_status, overflow, translate_error


def saying(message, **more):
    return json.dumps({"error": {"message": message, **more}}).encode()


@pytest.mark.parametrize(
    ("upstream", "status", "type"),
    [
        (400, 400, "invalid_request_error"),
        (401, 401, "authentication_error"),
        (402, 402, "billing_error"),
        (403, 403, "permission_error"),
        (413, 413, "request_too_large"),
        (429, 429, "rate_limit_error"),
        (501, 501, "not_supported"),
        (529, 529, "overloaded_error"),
        *((status, status, "api_error") for status in (500, 502, 503, 504)),
        *((status, 502, "api_error") for status in (302, 404, 408)),
        (422, 400, "invalid_request_error"),
        (498, 429, "rate_limit_error"),
    ],
)
def test_a_status_becomes_one_that_the_client_knows(upstream, status, type):
    error = translate_error(upstream, saying("boom"))
    assert (error.status, error.type, error.message) == (status, type, "boom")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'{"message":"b","error":{"message":"a"}}', "a"),
        (b'{"response":{"error":{"message":"a"}}}', "a"),
        (b'{"message":"a","detail":"b"}', "a"),
        (b'{"detail":"a","error":"b"}', "a"),
        (b'{"message":7,"error":"a"}', "a"),
        (b'[{"error":{"message":"a"}}]', "a"),
        (b'{"detail":[{"msg":"a"}]}', '{"detail":[{"msg":"a"}]}'),
        (b"<h1>Bad \xff</h1>\r\n", "<h1>Bad \ufffd</h1>"),
        (b"", "the upstream answered with status 500"),
    ],
)
def test_the_message_is_found_wherever_the_provider_puts_it(body, message):
    assert translate_error(500, body).message == message


@pytest.mark.parametrize(
    ("body", "figures"),
    [
        (
            saying("request (9238 tokens) exceeds the available context size (8192 tokens)"),
            (9238, 8192),
        ),
        (
            saying(
                "Maximum context length is 128,000 tokens; you asked for 131,000 (127,000 + 4000)"
            ),
            (131000, 128000),
        ),
        (saying("prompt token count of 9_000 exceeds the limit of 8_000"), (9000, 8000)),
        (
            saying("The input (9000 tokens) is longer than the model's context length (8000)"),
            (9000, 8000),
        ),
        (
            saying("maximum prompt length is 8000 but the request contains 9000 tokens"),
            (9000, 8000),
        ),
        (saying("The input token count (9000) exceeds the maximum allowed (8000)"), (9000, 8000)),
        (saying("9000 is over 8000", type="exceed_context_size_error"), (9000, 8000)),
        (saying("prompt is too long: 900 tokens > 800 maximum"), (900, 800)),
        (
            saying(
                "Provider returned error",
                metadata={"raw": "prompt is too long: 9000 tokens > 8000 maximum"},
            ),
            (9000, 8000),
        ),
        (saying("no", code="context_length_exceeded"), None),
        (saying("Your input exceeds the context window of this model"), None),
        (saying("maximum context length is 8192 tokens"), None),
        (saying("the context length is only 512"), None),
        (saying("Input exceeds the maximum allowed input length"), None),
        (b"Context length exceeded", None),
    ],
    ids=range(15),
)
def test_an_overflow_is_put_in_the_words_that_make_the_client_compact(body, figures):
    expected = "prompt is too long" + (
        ": {} tokens > {} maximum".format(*figures) if figures else ""
    )
    for error in overflow(body), translate_error(500, body):
        assert (error.status, error.type, error.message) == (400, "invalid_request_error", expected)


@pytest.mark.parametrize("message", ["image exceeds the limit", "unknown context window", ""])
def test_other_errors_are_no_overflow(message):
    assert overflow(saying(message)) is None


def test_a_rate_limit_is_never_taken_for_an_overflow():
    assert translate_error(429, saying("token count exceeds the limit per minute")).status == 429


def test_a_huge_error_is_cut_short():
    assert len(translate_error(400, saying("maximum context length " + "9" * 99999)).message) < 5000


@pytest.mark.parametrize(
    ("body", "figures"),
    [
        (
            saying("Your request exceeded model token limit: 262144 (requested: 291351)"),
            ": 291351 tokens > 262144 maximum",
        ),
        (
            saying("Input tokens exceed the configured limit of 272000 tokens. Yours had 300000."),
            ": 300000 tokens > 272000 maximum",
        ),
        (
            saying("The prompt (length 9000) is longer than the maximum model length of 8192"),
            ": 9000 tokens > 8192 maximum",
        ),
        (saying("[1261][Prompt exceeds max length][20270104123456abc]"), ""),
        (saying("不行", code="1261"), ""),
        (saying("invalid params, context window exceeds limit (2013)"), ""),
        (saying("Please reduce the length of the messages or completion."), ""),
        (saying("Context size has been exceeded."), ""),
        (saying("the input length exceeds the context length"), ""),
        (saying("tokens to keep from the initial prompt is greater than the context length"), ""),
        (saying("Range of input length should be [1, 129024]"), ""),
        (saying("Input is too long for requested model."), ""),
    ],
    ids=range(12),
)
def test_so_is_an_overflow_in_any_other_providers_words(body, figures):
    assert translate_error(400, body).message == "prompt is too long" + figures


def test_a_limit_per_minute_is_no_overflow_whatever_its_status():
    assert overflow(saying("prompt exceeds the limit of 6000 tokens per minute")) is None


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"metadata": {"raw": "Bad id", "provider_name": "Groq"}}, "Failed: Bad id (Groq)"),
        ({"metadata": {"raw": saying("Bad id").decode()}}, "Failed: Bad id"),
        ({"metadata": {"raw": {"detail": "Bad id"}}}, "Failed: Bad id"),
        ({"metadata": {"reasons": ["violence"]}}, 'Failed: ["violence"]'),
        ({"innererror": {"code": "Filtered"}}, 'Failed: {"code":"Filtered"}'),
        ({"failed_generation": "<function"}, "Failed: <function"),
        ({"metadata": {"raw": "Failed"}}, "Failed"),
    ],
)
def test_a_cause_that_is_kept_apart_from_the_message_is_shown(more, message):
    assert translate_error(400, saying("Failed", **more)).message == message


@pytest.mark.parametrize(
    ("status", "body", "meant"),
    [
        (429, saying("Suspended", type="exceeded_current_quota_error"), 402),
        (429, saying("Insufficient balance or no resource package.", code="1113"), 402),
        (403, b'{"error": "Your team has either used all available credits or..."}', 402),
        (500, saying("insufficient balance (1008)"), 402),
        (400, saying("API key not valid. Please pass a valid API key."), 401),
        (None, b'{"base_resp": {"status_code": 1002, "status_msg": "Slow down"}}', 429),
        (None, saying("Busy", code="503"), 503),
    ],
)
def test_an_error_stands_for_the_status_that_its_words_mean(status, body, meant):
    assert meant_status(status, body) == meant
