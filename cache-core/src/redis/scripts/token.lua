-- Reads the token of a tag or of a `local` value, and makes one if there is none.
--
-- The key is a hash: `t` is "microseconds nonce", and `at` the time of the last invalidation.
--
-- ARGV  1 nonce, 2 how long the token must live
-- Reply {t, time since the last invalidation}

local fields = fetch('HMGET', 't', 'at')
local token = fields[1]
if not (token and #token == 33 and string.match(token, '^%d+ %x+$')) then
  token = string.format('%010d%06d %s', time[1], time[2], ARGV[1])
  redis.call('HSET', key, 't', token)
end
outlive(tonumber(ARGV[2]))
return {token, math.max(0, now - (tonumber(fields[2]) or 0))}
