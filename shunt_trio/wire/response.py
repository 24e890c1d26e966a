"""A response that is at hand in full."""

from typing import Self

from msgspec import Struct

from shunt_trio.wire import headers as http
from shunt_trio.wire.errors import ApiError
from shunt_trio.wire.rawjson import encode


class Response(Struct, frozen=True):
    status: int
    headers: http.Headers
    body: bytes

    @classmethod
    def json(cls, value: object) -> Self:
        return cls(200, [http.JSON], encode(value))

    @classmethod
    def error(cls, error: ApiError) -> Self:
        retry = [(b"retry-after", b"1")] if error.status == 503 else []
        return cls(error.status, [http.JSON, *retry], error.body())

    def with_headers(self, headers: http.Headers) -> Self:
        """They take the place of any of the same names."""
        names = dict(headers)
        kept = [pair for pair in self.headers if pair[0] not in names]
        return type(self)(self.status, kept + headers, self.body)
