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
from store.scripts import script

_STAGES = TypeAdapter(Sequence[StageTiming])
_DIAGNOSTICS = TypeAdapter(Sequence[Diagnostic])

_START = """
local id, worker = unpack(ARGV)
if not is_open(redis.call('HGET', BUILD .. id, 'state')) then
    redis.call('ZREM', OPEN_BUILDS, id)
    return false
end
redis.call('HSET', BUILD .. id, 'state', 'running', 'worker', worker, 'started_at', now(), 'stages', '[]')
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

    async def start(self, build_id: str, worker: str) -> Attempt | None:
        """Begin the next attempt at a build; None if the build has ended."""
        if not (reply := await self._start(args=[build_id, worker])):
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

    async def oldest_open(self, count: int) -> list[str]:
        found = await self._redis.zrange(keys.OPEN_BUILDS, 0, count - 1)
        return [build_id.decode() for build_id in found if isinstance(build_id, bytes)]
