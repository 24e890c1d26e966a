"""`shunt logout`: revokes a ChatGPT login, and removes its tokens from this machine."""

from argparse import Namespace

from shunt_trio.cli import CommandError, complain
from shunt_trio.cli.logins import run_with_login
from shunt_trio.net import Network
from shunt_trio.net.client import HttpClient
from shunt_trio.upstream.plan.files import LoginFile, NoLogin, names_in
from shunt_trio.upstream.plan.issuer import Issuer, IssuerError

_BY_HAND = "To be sure, disconnect shunt-trio in ChatGPT's settings."


def main(arguments: Namespace) -> None:
    """Sign out of the login that the arguments name."""
    run_with_login(arguments, log_out)


async def log_out(file: LoginFile, http: HttpClient, network: Network) -> None:
    """Revoke the login in `file`, and erase its tokens even if they could not be revoked."""
    if not file.path.exists():
        others = ", ".join(names_in(file.folder))
        advice = f"; --name takes one of {others}" if others else ""
        raise CommandError(f"there is no ChatGPT login in {file.path}{advice}")
    async with file.locked():  # or a refresh that is under way would bring the tokens back
        try:
            login = file.recover()
        except NoLogin:
            file.delete()
            complain(f"warning: {file.path} could not be read, so nothing was revoked. {_BY_HAND}")
        else:
            try:
                if login.refresh_token:
                    await Issuer(login.issuer, http, network).revoke(login)
            except IssuerError as error:
                complain(f"warning: the token may not be revoked, as {error}. {_BY_HAND}")
            finally:
                file.write(login.signed_out())
    print(f"Signed out of {file}. Its tokens are gone from this machine.")
