"""Opening the store."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from urllib.parse import urlsplit

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis

from api_schemas.jobs import BuildSpec, Job, WorkerInfo
from store import keys
from store.blobs import Blobs
from store.builds import Builds
from store.changes import Changes
from store.errors import StoreError, StoreUnreachable
from store.jobs import Jobs
from store.offers import LANES, Offers
from store.queue import Queue, open_queue

_REQUEUED_AT_ONCE = 100


class Store:
    def __init__(self, redis: Redis, queues: Mapping[str, Queue]) -> None:
        self.redis = redis
        self.queues = queues
        self.offers = Offers(redis)
        self.changes = Changes(redis)
        self.blobs = Blobs(redis)
        self.builds = Builds(redis)
        self.jobs = Jobs(redis, self.changes)

    async def submit(
        self,
        spec: BuildSpec,
        compiler: str,
        name: str | None,
        labels: Mapping[str, str],
        offer_seconds: float | None = None,
    ) -> Job:
        """Record a job, and queue its build if that is still to do."""
        job = await self.jobs.record(spec, compiler, name, labels, offer_seconds)
        if job.state == "queued":
            with suppress(RedisError):  # the job is accepted all the same: see `requeue_stranded`
                for lane in await self.offers.lanes_for(spec.target):
                    await self.queues[lane].add(job.build)
        return job

    async def requeue_stranded(self, lane: str) -> None:
        """Queue open builds that have no message in the lane, as after a crash between recording a job and queueing it.

        Only the oldest are looked at; a stranded build becomes one of them as the others end.
        """
        for build_id in await self.builds.oldest_open(_REQUEUED_AT_ONCE, LANES[lane]):
            await self.queues[lane].add(build_id)

    async def workers(self) -> list[WorkerInfo]:
        """Those that have sent a heartbeat in the last few seconds."""
        alive = [worker for queue in self.queues.values() for worker in await queue.workers()]
        return sorted(alive, key=lambda worker: worker.name)


@asynccontextmanager
async def open_store(url: str) -> AsyncIterator[Store]:
    """Raises StoreError if Redis does not answer, or holds data of a format that this version cannot read."""
    try:
        pool = BlockingConnectionPool.from_url(url, max_connections=64)
    except ValueError:
        # Not the library's message, which may quote a part of the password.
        raise StoreError(
            "that is no Redis URL; write redis://:PASSWORD@HOST:PORT, rediss://... or unix://PATH"
        ) from None
    async with Redis.from_pool(pool) as redis:
        try:
            await _check_format(redis)
        except RedisError as error:
            raise StoreUnreachable(f"cannot use the Redis at {without_secrets(url)}: {error}") from error
        async with AsyncExitStack() as stack:
            store = Store(redis, {lane: await stack.enter_async_context(open_queue(url, lane)) for lane in LANES})
            try:
                yield store
            finally:
                await store.changes.close()


def without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


async def _check_format(redis: Redis) -> None:
    await redis.set(keys.FORMAT, keys.FORMAT_VERSION, nx=True)
    if (found := int(await redis.get(keys.FORMAT) or 0)) != keys.FORMAT_VERSION:
        raise StoreError(
            f"Redis holds Shardforge data of format {found}, and this version reads format {keys.FORMAT_VERSION}; "
            "upgrade Shardforge, or use another Redis or data directory"
        )
