import asyncio

import pytest

pytestmark = pytest.mark.anyio


async def test_a_task_that_talks_to_redis_stops_at_whatever_moment_it_is_cancelled(store):
    async def talk():
        for _ in range(50):
            await store.redis.echo("old")

    for turns in range(30):
        assert await store.redis.echo("new") == b"new"
        task = asyncio.create_task(talk())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled(), turns
