"""Letting go: the byte budget, and the expiry of jobs."""

from redis.asyncio import Redis

from store.scripts import script

_STEP = 200
"""Jobs, or entries of the ledger, for each script: Redis serves no one else meanwhile."""
_FRESH_MILLISECONDS = 5000
"""An artifact that found no room was stored all the same. Its job has this long to start the download."""

_TRIM = f"""
redis.call('HSET', LEDGER, 'budget', ARGV[1])
local stale, fresh = now() - ARGV[2], now() - {_FRESH_MILLISECONDS}
evict_while(function(used) return used < stale or used < fresh and is_over_budget() end, {_STEP})
"""

_EXPIRE = f"""
local jobs = redis.call('ZRANGEBYSCORE', ENDED_JOBS, '-inf', now() - ARGV[1], 'LIMIT', 0, {_STEP})
for _, job in ipairs(jobs) do
    local about, build = unpack(redis.call('HMGET', JOB .. job, 'about', 'build'))
    local is_whole, indexes = pcall(fixed_indexes, about)
    for _, index in ipairs(is_whole and indexes or {{JOBS}}) do redis.call('ZREM', index, job) end
    for _, state in ipairs({{'succeeded', 'failed', 'cancelled'}}) do redis.call('ZREM', JOBS_IN .. state, job) end
    redis.call('ZREM', ENDED_JOBS, job)
    redis.call('UNLINK', JOB .. job)
    if build and redis.call('HINCRBY', BUILD .. build, 'jobs', -1) <= 0 then
        uncache(build)
        forget(DUMPS .. build)
        redis.call('UNLINK', BUILD .. build)
    end
end
return #jobs
"""


class Upkeep:
    def __init__(self, redis: Redis) -> None:
        self._trim = script(redis, _TRIM)
        self._expire = script(redis, _EXPIRE)

    async def run(self, budget: int, keep_seconds: float) -> None:
        """Sets the budget for all who use this Redis. Removes jobs that ended, and bytes last used, that long ago.

        A build goes with its last job.
        """
        keep = round(1000 * keep_seconds)
        await self._trim(args=[budget, keep])
        while await self._expire(args=[keep]) == _STEP:
            pass
