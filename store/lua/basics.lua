-- Times come from Redis's clock, so that those written from different machines can be compared.

local function microseconds()
    local time = redis.call('TIME')
    return time[1] .. string.format('%06d', time[2])
end

local function now()
    return string.sub(microseconds(), 1, -4)
end

local function tally(counter)
    redis.call('HINCRBY', TALLIES, counter, 1)
end
