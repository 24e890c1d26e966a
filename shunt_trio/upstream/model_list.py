"""Fetches the default provider's own list of models."""

import math
from contextlib import aclosing
from urllib.parse import quote

import httpx
import trio
from msgspec import Struct

from shunt_trio.config.resolved import Config
from shunt_trio.net.client import Cut, HttpClient
from shunt_trio.upstream.credentials import API_VERSION, forwarded, signed
from shunt_trio.wire.headers import CREDENTIALS, Headers
from shunt_trio.wire.rawjson import view

SECONDS = 2  # Claude Code waits for 3
MAX_PAGES = 5
MAX_PAGE_BYTES = 8 << 20


class _Page(Struct):
    data: list[dict[str, object]]
    has_more: bool = False
    last_id: str | None = None


async def provider_models(
    http: HttpClient, config: Config, headers: Headers
) -> list[dict[str, object]]:
    """Return the entries of the default provider's `/v1/models`, across its pages.

    The list is empty if the provider does not speak Messages, there is no credential to ask with,
    or the request fails or takes too long.
    """
    backend = config.backend(config.server.default_provider, "")
    upstream = backend.upstream
    account = next((each for each in upstream.accounts if each.key and not each.disabled), None)
    own = [
        pair
        for pair in forwarded(headers, config, backend)
        if pair[0] in CREDENTIALS or pair[0] == b"anthropic-beta"
    ]
    if upstream.kind != "anthropic" or not (account or any(n in CREDENTIALS for n, _ in own)):
        return []
    sent = signed([*own, API_VERSION], upstream, account)
    found, after = [], ""
    with trio.move_on_after(SECONDS):
        for _ in range(MAX_PAGES):
            try:
                address = f"{upstream.base_url}/v1/models?limit=1000{after}"
                async with aclosing(await http.call(upstream.network, address, sent)) as incoming:
                    page = view(await incoming.read_all(math.inf, MAX_PAGE_BYTES), _Page)
            except (httpx.TransportError, httpx.InvalidURL, Cut):
                return []
            if incoming.status != 200 or page is None:
                return []
            found += page.data
            if not page.has_more or not page.last_id:
                break
            after = f"&after_id={quote(page.last_id, safe='')}"
        return found
    return []
