"""What the client and the log are told of an exception that ends a request."""

import traceback

from shunt_trio.report.log import log
from shunt_trio.wire.response import ApiError

SHUTTING_DOWN = ApiError(503, "the gateway is shutting down")
FAULT = ApiError(500, "a fault in the gateway; its log says where")


def _cause(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


def for_client(error: Exception) -> ApiError:
    cause = _cause(error)
    return cause if isinstance(cause, ApiError) else FAULT


def log_fault(error: Exception) -> None:
    """The exception's own text may quote a prompt or a key, so only its place is logged."""
    cause = _cause(error)
    places = "".join(traceback.format_tb(cause.__traceback__))
    log.error("a fault in the gateway: %s\n%s", type(cause).__name__, places.rstrip())
