"""Handles an unexpected exception in a request or a background task, so that nothing leaks."""

import traceback
from collections.abc import Awaitable, Callable

import trio

from shunt_trio.report.log import log
from shunt_trio.wire.response import ApiError

SHUTTING_DOWN = ApiError(503, "the gateway is shutting down")
FAULT = ApiError(500, "a fault in the gateway; its log says where")

MAX_RESTART_SECONDS = 60


def _cause(error: Exception) -> Exception:
    """Return the exception itself, or the first one inside an exception group."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


def for_client(error: Exception) -> ApiError:
    """Return the error to send to the client: the `ApiError` that was raised, or else a 500."""
    cause = _cause(error)
    return cause if isinstance(cause, ApiError) else FAULT


def log_fault(error: Exception) -> None:
    """Log an unexpected exception's type and traceback.

    Its message is left out, because it may quote a prompt or a key.
    """
    cause = _cause(error)
    places = "".join(traceback.format_tb(cause.__traceback__))
    log.error("a fault in the gateway: %s\n%s", type(cause).__name__, places.rstrip())


async def keep_running(task: Callable[[], Awaitable[None]]) -> None:
    """Run a background task, and restart it with a growing delay whenever it raises.

    Otherwise its exception would end every running turn.
    """
    seconds = 1
    while True:
        try:
            return await task()
        except Exception as error:
            log_fault(error)
        await trio.sleep(seconds)
        seconds = min(2 * seconds, MAX_RESTART_SECONDS)
