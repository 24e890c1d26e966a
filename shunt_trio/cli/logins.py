"""What `shunt login` and `shunt logout` share."""

import os
from argparse import Namespace
from collections.abc import Awaitable, Callable
from contextlib import aclosing

import trio

from shunt_trio.cli import CommandError
from shunt_trio.config.errors import why_not_built
from shunt_trio.config.load import Location
from shunt_trio.config.plan import PLAN
from shunt_trio.config.upstreams import Logins
from shunt_trio.net import Network
from shunt_trio.net.client import HttpClient
from shunt_trio.net.transport import open_transport
from shunt_trio.upstream.plan.files import LoginError, LoginFile

Job = Callable[[LoginFile, HttpClient, Network], Awaitable[None]]


def run_with_login(arguments: Namespace, job: Job) -> None:
    """Run `job` under trio, on the login file that the command's arguments name.

    The config need not load, but the variables in `shunt.env` count, as they do for the gateway.
    """
    if arguments.provider != PLAN:
        why = why_not_built(arguments.provider)
        raise CommandError(f"the only login is {PLAN}" + (f". {why}" if why else ""))
    logins = Logins.find(Location.find(arguments.config, os.environ).variables())

    async def run() -> None:
        async with aclosing(HttpClient(open_transport)) as http:
            await job(LoginFile(logins.folder, arguments.name), http, logins.network)

    try:
        trio.run(run)
    except LoginError as error:
        raise CommandError(error.message) from None
    except BaseExceptionGroup as group:
        if group.subgroup(KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
