"""The names of a ChatGPT plan, and the only hosts that its tokens may reach."""

from typing import Final
from urllib.parse import urlsplit

from shunt_trio.config.address import is_loopback, split_url

PLAN = "chatgpt-plan"  # the preset, its dialect, and what `shunt login` signs in to
PLAN_AUTH: Final = "chatgpt_plan_oauth"
DEFAULT_LOGIN = "default"
ACCOUNT_NAME = "[a-z0-9-]{1,64}"  # a login's is also the name of its file

ISSUER = "https://auth.openai.com"  # it gives out tokens
API = "https://api.openai.com/v1"  # and this takes them


def may_stand_for(url: str, real: str) -> bool:
    """Return whether a token that is meant for `real` may be sent to `url`.

    It may if `url` has the same HTTPS origin, or is on loopback.
    """
    given = split_url(url)
    if given is None or given.username is not None:
        return False
    origin = (given.scheme, given.hostname, given.port or 443)
    return origin == ("https", urlsplit(real).hostname, 443) or is_loopback(given.hostname or "")
