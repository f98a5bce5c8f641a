"""Jobs: the API's side of the store.

A job is an immutable note of one request, pointing at the build that answers it. All that changes is in the build
(store/builds.py), so a cache hit and a request that joins a running compile are the same small write.
"""

import json
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from redis.asyncio import Redis

from api_schemas.jobs import BuildSpec, Job, JobPage
from store import keys
from store.cache_key import cache_key
from store.changes import Changes
from store.errors import MissingBlob, NotOffered
from store.scripts import script

_SCAN_STEP = 100
_MOST_SCANNED = 2000

_READ_JOB = """
local function read_job(id)
    local build = redis.call('HGET', JOB .. id, 'build')
    return build and {id, redis.call('HGETALL', JOB .. id), redis.call('HGETALL', BUILD .. build)}
end
"""

_READ = """
local jobs = {}
for _, id in ipairs(ARGV) do
    jobs[#jobs + 1] = read_job(id) or nil
end
return jobs
"""

_SUBMIT = """
local id, new_build, key, spec, compiler, about, target, period = unpack(ARGV, 1, 8)
if redis.call('EXISTS', JOB .. id) == 1 then return read_job(id) end

local build = redis.call('GET', CACHE .. key)
local found = build and redis.call('HMGET', BUILD .. build, 'state', 'artifact') or {}
local cached = found[1] == 'succeeded' and redis.call('EXISTS', BLOB .. found[2]) == 1
if not cached and period ~= '' and now() - (redis.call('ZSCORE', OFFERS, target) or 0) > tonumber(period) then
    return false
end
if not cached and not is_open(found[1]) then
    for i = 9, #ARGV do
        if redis.call('EXISTS', BLOB .. ARGV[i]) == 0 then return ARGV[i] end
    end
    build = new_build
    redis.call('HSET', BUILD .. build, 'state', 'queued', 'spec', spec, 'compiler', compiler, 'cache_key', key)
    redis.call('HSET', BUILD .. build, 'target', target)
    redis.call('ZADD', OPEN_BUILDS, now(), build)
    redis.call('SET', CACHE .. key, build)
end
redis.call('HSET', JOB .. id, 'build', build, 'cached', cached and 1 or 0, 'about', about, 'created_at', now())
redis.call('ZADD', JOBS, redis.call('INCR', JOB_SEQUENCE), id)
return read_job(id)
"""


class Jobs:
    def __init__(self, redis: Redis, changes: Changes) -> None:
        self._redis = redis
        self._changes = changes
        self._read = script(redis, _READ_JOB + _READ)
        self._submit = script(redis, _READ_JOB + _SUBMIT)

    async def record(
        self,
        spec: BuildSpec,
        compiler: str,
        name: str | None,
        labels: Mapping[str, str],
        offer_seconds: float | None = None,
    ) -> Job:
        """Add a job, on the cached or open build of its spec if there is one, else on a new build.

        Raises MissingBlob, and records nothing, if a build is needed and the module or one of its files is not stored.
        Raises NotOffered if a worker is needed, and none has offered the target within `offer_seconds`.
        """
        job_id, build_id = uuid.uuid4().hex, uuid.uuid4().hex
        about = json.dumps({"name": name, "labels": labels})
        build = [build_id, cache_key(spec, compiler), spec.model_dump_json(), compiler]
        period = "" if offer_seconds is None else str(round(1000 * offer_seconds))
        reply = await self._submit(args=[job_id, *build, about, spec.target, period, *spec.blobs])
        if reply is None:
            raise NotOffered(spec.target)
        if isinstance(reply, bytes):
            raise MissingBlob(reply.decode())
        return _parse_job(*reply)

    async def get(self, job_id: str) -> Job | None:
        found = await self._read(args=[job_id])
        return _parse_job(*found[0]) if found else None

    async def follow(self, job: Job, seconds: float = float("inf")) -> AsyncGenerator[Job]:
        """The job as it is now and after each change, until it ends, time is up or the store is closing."""
        deadline = time.monotonic() + seconds
        seen = None
        # Watch before reading, so that no change can fall between the two.
        with self._changes.watch(job.build) as wait_for_change:
            while current := await self.get(job.id):
                if current != seen:
                    yield (seen := current)
                remaining = deadline - time.monotonic()
                if current.ended or remaining <= 0 or self._changes.closed:
                    return
                await wait_for_change(remaining)

    async def page(self, wanted: Callable[[Job], bool], limit: int, cursor: int | None) -> JobPage:
        """Wanted jobs, newest first. The search is bounded, so a page that has a next one may still be short."""
        jobs: list[Job] = []
        for _ in range(_MOST_SCANNED // _SCAN_STEP):
            newest = "+inf" if cursor is None else f"({cursor}"
            entries: Any = await self._redis.zrevrangebyscore(keys.JOBS, newest, "-inf", 0, _SCAN_STEP, withscores=True)
            sequence = {job_id: int(score) for job_id, score in entries}
            for reply in await self._read(args=list(sequence)):
                if wanted(job := _parse_job(*reply)):
                    if len(jobs) == limit:
                        return JobPage(jobs=jobs, next_cursor=str(sequence[reply[0]] + 1))
                    jobs.append(job)
            if len(sequence) < _SCAN_STEP:
                return JobPage(jobs=jobs, next_cursor=None)
            cursor = min(sequence.values())
        return JobPage(jobs=jobs, next_cursor=str(cursor))


def _parse_job(job_id: bytes, job_fields: list[bytes], build_fields: list[bytes]) -> Job:
    job, build = _pairs(job_fields), _pairs(build_fields)

    def moment(milliseconds: str | None) -> datetime | None:
        # A job that came late to its build did not start, or end, before it was made.
        if milliseconds is None:
            return None
        return datetime.fromtimestamp(max(int(milliseconds), int(job["created_at"])) / 1000, UTC)

    return Job.model_validate(
        {
            **json.loads(build["spec"]),
            **json.loads(job["about"]),
            "id": job_id.decode(),
            "state": build["state"],
            "cached": job["cached"] == "1",
            "build": job["build"],
            "created_at": moment(job["created_at"]),
            "started_at": moment(build.get("started_at")),
            "finished_at": moment(build.get("finished_at")),
            "stages": json.loads(build.get("stages", "[]")),
            "diagnostics": json.loads(build.get("diagnostics", "[]")),
            "artifact": {"digest": build["artifact"], "size": build["artifact_size"]} if "artifact" in build else None,
        }
    )


def _pairs(flat: list[bytes]) -> dict[str, str]:
    return {field.decode(): value.decode() for field, value in zip(flat[::2], flat[1::2], strict=True)}
