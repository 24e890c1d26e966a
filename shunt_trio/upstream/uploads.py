"""Compressing the request of an attempt that may use gzip.

Something on the way may refuse gzip. `failures` says whether a refusal could be about that, and
`attempts` then tries once more without it.
"""

from msgspec.structs import replace

from shunt_trio.config.upstreams import Upstream
from shunt_trio.net.compression import SMALLEST_BODY, Compressor
from shunt_trio.upstream.call import Attempt, Call, Outbound
from shunt_trio.upstream.failures import Gzip
from shunt_trio.wire.headers import CONTENT_ENCODING


class Uploads:
    """Compresses requests, and remembers which upstreams have accepted a compressed one."""

    def __init__(self) -> None:
        self._compressor = Compressor()
        self._accepting: set[str] = set()  # their base URLs, since a reload may move a name

    async def encode(self, call: Call, attempt: Attempt, plain: Outbound) -> tuple[Outbound, Gzip]:
        """Return the request as it goes on the wire, and whether that is gzipped."""
        if not attempt.may_gzip or sum(map(len, plain.body)) < SMALLEST_BODY:
            return plain, Gzip.NOT_USED
        body = await self._compressor.gzip(plain.body, call.owner)
        headers = [pair for pair in plain.headers if pair[0] != CONTENT_ENCODING]
        headers.append((CONTENT_ENCODING, b"gzip"))
        has_accepted = attempt.backend.upstream.base_url in self._accepting
        gzip = Gzip.ACCEPTED_BEFORE if has_accepted else Gzip.ON_TRIAL
        return replace(plain, headers=headers, body=[memoryview(body)]), gzip

    def accepted(self, upstream: Upstream) -> None:
        """Note that `upstream` has answered a gzipped request."""
        self._accepting.add(upstream.base_url)
