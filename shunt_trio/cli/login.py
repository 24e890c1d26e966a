"""`shunt login`: signs in with ChatGPT, so that its plan can serve turns.

The browser ends up at an address on loopback, with a code in its query. If it runs on this machine
we get that request. If not, it shows an error, and the user pastes the address.
"""

import os
import socket
import sys
import uuid
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import h11
import trio

from shunt_trio.cli import CommandError, complain
from shunt_trio.cli.files import write_all
from shunt_trio.cli.logins import run_with_login
from shunt_trio.config.plan import ISSUER, PLAN, may_stand_for
from shunt_trio.net import Network
from shunt_trio.net.client import HttpClient
from shunt_trio.text import printable
from shunt_trio.upstream.plan.files import Login, LoginFile, NoLogin
from shunt_trio.upstream.plan.issuer import Issuer, IssuerError
from shunt_trio.upstream.plan.sign_in import SignIn

PORT = 1455
SECONDS = 300
MAX_ADDRESS_BYTES = 16 << 10

_INVITATION = """\
Continue with ChatGPT. Open this address in a browser:

  {url}

If the browser is on another machine, it will end on a page that does not load.
Paste that page's address here. Waiting for five minutes."""
_WELCOME = """\
Signed in as {who}. The login is in {path}.
An upstream with provider = "{plan}" now uses your ChatGPT plan; `shunt check` shows which.
Manage usage: https://chatgpt.com/settings/usage"""
_NOT_OURS = "That is not the address that ends this sign-in."

_Offer = Callable[[str], bool]  # takes an address, and says whether it was the one


def main(arguments: Namespace) -> None:
    """Sign in with ChatGPT, and save the login under the name that the user gave."""
    issuer = (arguments.issuer or ISSUER).rstrip("/")
    if not may_stand_for(issuer, ISSUER):
        raise CommandError(f"--issuer takes {ISSUER} or an address on loopback")
    run_with_login(arguments, partial(log_in, issuer=issuer))


async def log_in(file: LoginFile, http: HttpClient, network: Network, issuer: str = ISSUER) -> None:
    """Lead the user through a sign-in in a browser, and save the login in `file`.

    Nothing is written unless the sign-in succeeds.
    """
    saved = _saved(file, issuer)
    host_file = file.folder / "host-id"
    host_id = _host_id(host_file)
    with _listen() as listening:
        redirect = f"http://127.0.0.1:{listening.getsockname()[1]}/auth/callback"
        attempt = SignIn(Issuer(issuer, http, network), redirect, host_id, saved)
        print(_INVITATION.format(url=attempt.url), flush=True)
        callback = await _wait_for_callback(attempt, listening)
    again = f"To try again, {file.remedy}"
    if saved:
        again += f"; for another account add a new --name, or first delete {file.path}"
    if callback is None:
        raise CommandError(f"not signed in: the browser did not come back in five minutes. {again}")
    try:
        login = await attempt.finish(callback)
    except IssuerError as error:
        raise CommandError(f"not signed in: {error}. {again}") from None
    async with file.locked():
        write_all({host_file: f"{host_id}\n"})
        file.write(login)
    print(_WELCOME.format(who=printable(login.email or login.subject), path=file.path, plan=PLAN))


def _saved(file: LoginFile, issuer: str) -> Login | None:
    """Return the login that `file` has already, if any. Raises if it is from another issuer."""
    try:
        saved = file.read()
    except NoLogin:
        return None
    if saved.issuer != issuer:
        raise CommandError(
            f"{file} is from {saved.issuer}; use another --name, or delete {file.path}"
        )
    return saved


def _host_id(path: Path) -> str:
    """Return the random id by which OpenAI knows this machine: the saved one, or a new one.

    It is no secret, and says nothing about the machine.
    """
    try:
        return uuid.UUID(path.read_text().strip()).urn
    except (OSError, ValueError):
        return uuid.uuid4().urn


def _listen() -> socket.socket:
    """Listen for the browser on the usual port, or on any free one if that is taken.

    OpenAI accepts any port. Whoever has taken the usual one must not be sent the code.
    """
    with suppress(OSError):
        return socket.create_server(("127.0.0.1", PORT))
    try:
        return socket.create_server(("127.0.0.1", 0))
    except OSError as error:
        raise CommandError(f"cannot listen on 127.0.0.1: {error.strerror}") from None


async def _wait_for_callback(attempt: SignIn, listening: socket.socket) -> dict[str, str] | None:
    """Return the query of the address that ends the sign-in, or None if none comes in time.

    The address comes from the browser, or is pasted. Any web page can call loopback, so a wrong
    address does not end the wait.
    """
    callback, has_come = None, trio.Event()

    def offer(address: str) -> bool:
        nonlocal callback
        found = attempt.callback_in(address)
        if found:
            callback = found
            has_come.set()
        return bool(found)

    listener = trio.SocketListener(trio.socket.from_stdlib_socket(listening))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.serve_listeners, partial(_answer_browser, offer), [listener])
        nursery.start_soon(_read_pasted, offer)
        with trio.move_on_after(SECONDS):
            await has_come.wait()
        nursery.cancel_scope.cancel()
    return callback


async def _answer_browser(offer: _Offer, stream: trio.SocketStream) -> None:
    """Read one request from a browser, pass its address to `offer`, and answer it."""
    http = h11.Connection(h11.SERVER, MAX_ADDRESS_BYTES)
    with suppress(h11.ProtocolError, trio.BrokenResourceError):
        while (request := http.next_event()) is h11.NEED_DATA:
            http.receive_data(await stream.receive_some())
        if not isinstance(request, h11.Request):
            return
        is_ours = offer(request.target.decode("latin-1"))
        text = b"You can go back to the terminal." if is_ours else _NOT_OURS.encode()
        headers = [("content-type", "text/plain"), ("content-length", str(len(text)))]
        head = h11.Response(status_code=200 if is_ours else 400, headers=headers)
        with trio.move_on_after(1, shield=True):  # the right address has just ended the wait
            await stream.send_all(http.send(head) + text)


async def _read_pasted(offer: _Offer) -> None:
    """Pass whatever the user pastes to `offer`, until the input ends.

    It is read in a thread, since it may be a file or a terminal that other programs share.
    """
    with suppress(OSError):  # there is no input to read
        while sys.stdin:
            read = partial(os.read, sys.stdin.fileno(), MAX_ADDRESS_BYTES)
            pasted = await trio.to_thread.run_sync(read, abandon_on_cancel=True)
            if not pasted:
                return
            if pasted.strip() and not any(map(offer, pasted.decode("latin-1").split())):
                complain(f"{_NOT_OURS} Paste all of it, from http://127.0.0.1 on.")
