"""Pure work on a body, done where it will not hold up other streams."""

from collections.abc import Callable
from typing import TypeVar

import trio

T = TypeVar("T")

# Up to here the work takes a few milliseconds, and a thread would only add to them.
INLINE_BYTES = 4 << 20

# More threads would only take turns at the interpreter, and leave the event loop fewer.
_ONE_AT_A_TIME = trio.CapacityLimiter(1)


async def by_size(size: int, work: Callable[[], T]) -> T:
    if size <= INLINE_BYTES:
        return work()
    return await trio.to_thread.run_sync(work, limiter=_ONE_AT_A_TIME)
