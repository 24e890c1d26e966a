"""Reads the proxy and extra certificates from the environment, as Claude Code does."""

import ssl
from collections.abc import Iterator, Mapping
from urllib.parse import SplitResult

from shunt_trio.config.address import is_loopback, split_url
from shunt_trio.config.errors import ConfigError
from shunt_trio.config.secrets import Secret
from shunt_trio.net import Network

_EXTRA_CA = "NODE_EXTRA_CA_CERTS"


def network_for(url: SplitResult, environ: Mapping[str, str]) -> Network:
    """Return the proxy, if any, and the certificate files to use for requests to `url`."""
    files = (environ.get(name) or None for name in ("SSL_CERT_FILE", _EXTRA_CA))
    return Network(_proxy_for(url, environ), *files)


def unused_variables(environ: Mapping[str, str]) -> Iterator[str]:
    """Yield a warning if `ALL_PROXY` or `NODE_EXTRA_CA_CERTS` is set but cannot be used.

    These two are often set for other programs, so a bad value is no error.
    """
    proxy = _proxy(environ, "all")
    if proxy and not split_url(proxy):
        yield "ALL_PROXY is not used: it is not an http or https URL"
    path = environ.get(_EXTRA_CA)
    if path:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        except (OSError, ValueError) as error:
            yield f"{_EXTRA_CA} is not used: {error}"


def _variable(environ: Mapping[str, str], name: str) -> str:
    """Return the variable `name`, or else the one with that name in upper case, or else ""."""
    return environ.get(name) or environ.get(name.upper(), "")


def _proxy(environ: Mapping[str, str], scheme: str) -> str:
    """Return the URL in `<scheme>_proxy`, with `http://` added if it has no scheme, or ""."""
    proxy = _variable(environ, f"{scheme}_proxy")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _proxy_for(url: SplitResult, environ: Mapping[str, str]) -> Secret | None:
    """Return the URL of the proxy through which to reach `url`, or None to connect directly.

    Loopback and the hosts in `no_proxy` are reached directly. Raises `ConfigError` if the scheme's
    own proxy is needed and is not an http or https URL.
    """
    for_all = _proxy(environ, "all")
    proxy = _proxy(environ, url.scheme) or (split_url(for_all) and for_all)
    if not proxy or is_loopback(url.hostname or ""):
        return None
    # Imported here because it is slow to import and few machines have a proxy.
    from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

    if proxy_bypass_environment(url.netloc, {"no": _variable(environ, "no_proxy")}):
        return None
    if not split_url(proxy):
        raise ConfigError("", f"{url.scheme.upper()}_PROXY must be an http or https URL")
    return Secret(proxy)
