"""The prelude of the Lua scripts by which the store changes several keys in one step."""

from redis.asyncio import Redis
from redis.commands.core import AsyncScript

from store import keys

# Times come from Redis's clock, so that those written from different machines can be compared.
_PRELUDE = f"""
local JOB, BUILD, DUMPS = '{keys.job("")}', '{keys.build("")}', '{keys.dumps("")}'
local CACHE, BLOB = '{keys.cache("")}', '{keys.blob("")}'
local JOBS, JOB_SEQUENCE = '{keys.JOBS}', '{keys.JOB_SEQUENCE}'
local OPEN_BUILDS, CHANGES = '{keys.OPEN_BUILDS}', '{keys.CHANGES}'
local OFFERS, WORKERS = '{keys.OFFERS}', '{keys.WORKERS}'

local function now()
    local time = redis.call('TIME')
    return time[1] .. string.format('%03d', math.floor(time[2] / 1000))
end

local function is_open(state)
    return state == 'queued' or state == 'running'
end
"""


def script(redis: Redis, body: str) -> AsyncScript:
    return redis.register_script(_PRELUDE + body)
