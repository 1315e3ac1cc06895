-- The nodes that report: a sorted set of their ids, scored by when each was last heard from.
--
-- ARGV  1 [j]oin or stay, [x] leave, or [l]ist, 2 the node's id, 3 how long a silent node stays listed
-- Reply {the time, for a list [id, how long it has been silent]..}

local MOST_LISTED = 1000
local action, id, life = ARGV[1], ARGV[2], tonumber(ARGV[3])
local members = {}

fetch('ZRANGE', 0, 0)
if action == 'j' then
  -- A removal goes first: once a script has written, Redis lets it go on even when out of memory.
  redis.call('ZREM', key, '')
  redis.call('ZADD', key, digits(now), id)
  redis.call('ZREMRANGEBYSCORE', key, 0, digits(now - life))
  outlive(life)
elseif action == 'x' then
  redis.call('ZREM', key, id)
else
  members = redis.call('ZRANGEBYSCORE', key, digits(now - life), '+inf', 'WITHSCORES', 'LIMIT', 0, MOST_LISTED)
  for i = 2, #members, 2 do
    members[i] = math.max(0, now - members[i])
  end
end
return {now, members}
