"""Work that a process repeats in the background."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from redis import RedisError


@asynccontextmanager
async def repeating(chore: Callable[[], Awaitable[None]], seconds: float) -> AsyncIterator[None]:
    """Does the chore now and after each pause, for as long as the context is open, and through outages of Redis."""

    async def once() -> None:
        with suppress(RedisError):
            await chore()

    async def again_and_again() -> None:
        while True:
            await asyncio.sleep(seconds)
            await once()

    await once()
    task = asyncio.create_task(again_and_again())
    try:
        yield
    finally:
        task.cancel()
