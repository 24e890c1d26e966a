"""An upstream's accounts. An account is a key, or the login of a ChatGPT plan."""

from msgspec.structs import replace

from shunt_trio.config.plan import DEFAULT_LOGIN
from shunt_trio.config.upstreams import Account, Upstream
from shunt_trio.upstream.plan.files import LoginFile, names_in


def accounts_of(upstream: Upstream) -> tuple[Account, ...]:
    """Return an upstream's keys, or the logins that the config lists, or all saved logins.

    A login that the config does not list counts as disabled while it is signed out.
    """
    if not upstream.logins:
        return upstream.accounts
    if upstream.logins.listed:
        return upstream.logins.listed
    folder = upstream.logins.folder
    found = tuple(map(Account, names_in(folder) or [DEFAULT_LOGIN]))
    if len(found) == 1:
        return found
    signed_out = [each for each in found if LoginFile(folder, each.name).problem()]
    if len(signed_out) == len(found):  # To try one gives the error that says how to sign in.
        return found
    return tuple(replace(account, disabled=account in signed_out) for account in found)
