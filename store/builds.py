"""Builds: the worker's side of the store. A build is one run of the compiler, shared by identical jobs.

The queue delivers at least once, so every step here can be repeated: the first result stands, and an attempt that
has been superseded can no longer report progress.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter
from redis.asyncio import Redis

from api_schemas.diagnostics import Diagnostic
from api_schemas.jobs import BlobInfo, BuildSpec, StageTiming
from store import keys
from store.offers import OFFER_EVERY_SECONDS
from store.scripts import script

_STAGES = TypeAdapter(Sequence[StageTiming])
_DIAGNOSTICS = TypeAdapter(Sequence[Diagnostic])

_START = """
local id, worker, lane, lease = unpack(ARGV)
local state, owner, owners_lane = unpack(redis.call('HMGET', BUILD .. id, 'state', 'worker', 'lane'))
if not is_open(state) then
    redis.call('ZREM', OPEN_BUILDS, id)
    return false
end
if owners_lane and owners_lane ~= lane then
    local last_heard = redis.call('ZSCORE', WORKERS, owners_lane .. ' ' .. owner) or 0
    if now() - last_heard <= tonumber(lease) then return false end
end
redis.call('HSET', BUILD .. id, 'state', 'running', 'worker', worker, 'lane', lane, 'started_at', now(), 'stages', '[]')
redis.call('UNLINK', DUMPS .. id)
redis.call('PUBLISH', CHANGES, id)
return {redis.call('HINCRBY', BUILD .. id, 'attempts', 1), unpack(redis.call('HMGET', BUILD .. id, 'spec', 'compiler'))}
"""

_PROGRESS = """
local id, attempt, stages, stage, dump = unpack(ARGV)
local build = redis.call('HMGET', BUILD .. id, 'state', 'attempts')
if build[1] ~= 'running' or build[2] ~= attempt then return end
redis.call('HSET', BUILD .. id, 'stages', stages)
redis.call('HSET', DUMPS .. id, stage, dump)
redis.call('PUBLISH', CHANGES, id)
"""

_FINISH = """
local id, compiler, diagnostics, artifact, size = unpack(ARGV)
local build = redis.call('HMGET', BUILD .. id, 'state', 'compiler', 'cache_key')
if not is_open(build[1]) then return end
local state = artifact and 'succeeded' or 'failed'
redis.call('HSET', BUILD .. id, 'state', state, 'diagnostics', diagnostics, 'finished_at', now())
if artifact then redis.call('HSET', BUILD .. id, 'artifact', artifact, 'artifact_size', size) end
if not artifact or compiler ~= build[2] then redis.call('DEL', CACHE .. build[3]) end
redis.call('ZREM', OPEN_BUILDS, id)
redis.call('PUBLISH', CHANGES, id)
"""

_OLDEST_OPEN = """
local count, wanted, found = tonumber(ARGV[1]), {}, {}
for i = 2, #ARGV do wanted[ARGV[i]] = true end
for _, id in ipairs(redis.call('ZRANGE', OPEN_BUILDS, 0, 20 * count)) do
    local target = redis.call('HGET', BUILD .. id, 'target')
    if not target or wanted[target] then found[#found + 1] = id end
    if #found == count then break end
end
return found
"""


@dataclass(frozen=True)
class Attempt:
    build: str
    number: int
    spec: BuildSpec
    compiler: str
    """The fingerprint of the compiler that the API had when it accepted the build."""


class Builds:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._start = script(redis, _START)
        self._progress = script(redis, _PROGRESS)
        self._finish = script(redis, _FINISH)
        self._oldest_open = script(redis, _OLDEST_OPEN)

    async def start(self, build_id: str, worker: str, lane: str = "cpu", lease_seconds: float = 0) -> Attempt | None:
        """Begin the next attempt at a build; None if it has ended, or a worker of another lane has it and is alive.

        Within a lane, the queue itself sees to it that only a lost build is delivered again.
        """
        lease = round(1000 * (lease_seconds + OFFER_EVERY_SECONDS))
        if not (reply := await self._start(args=[build_id, worker, lane, lease])):
            return None
        number, spec, compiler = reply
        return Attempt(build_id, number, BuildSpec.model_validate_json(spec), compiler.decode())

    async def progress(self, attempt: Attempt, stages: Sequence[StageTiming], dump: str) -> None:
        """Note the stages that have ended, and the IR after the last of them."""
        packed = zlib.compress(dump.encode(), level=1)
        await self._progress(args=[attempt.build, attempt.number, _STAGES.dump_json(stages), stages[-1].name, packed])

    async def finish(
        self, attempt: Attempt, compiler: str, artifact: BlobInfo | None, diagnostics: Sequence[Diagnostic]
    ) -> None:
        """End the build: it succeeded if there is an artifact, which must be stored already.

        Neither a failure nor the work of another compiler than the one asked for stays in the cache.
        """
        stored: list[str | int] = [artifact.digest, artifact.size] if artifact else []
        await self._finish(args=[attempt.build, compiler, _DIAGNOSTICS.dump_json(diagnostics), *stored])

    async def dump(self, build_id: str, stage: str) -> str | None:
        packed = await self._redis.hget(keys.dumps(build_id), stage)
        return zlib.decompress(packed).decode() if isinstance(packed, bytes) else None

    async def oldest_open(self, count: int, targets: Sequence[str]) -> list[str]:
        """Of the builds for these targets. The search past the others is bounded."""
        return [build_id.decode() for build_id in await self._oldest_open(args=[count, *targets])]
