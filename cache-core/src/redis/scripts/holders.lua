-- Lists the nodes that may hold credit from one balance, so that a node which recalls it knows
-- whether to wait, and for how long. No credit passes through Redis.
--
-- The key is a sorted set of claims, each scored by when it expires.
--
-- ARGV  1 [a]dd or renew a claim, [d]rop one, [r]ecall, or [l]ist
--       for a and d: 2 claim, 3 length of a lease        for r: 2 channel, 3 notice
-- Reply the claims that there were

local action = ARGV[1]
reply = fetch('ZRANGEBYSCORE', digits(now), '+inf')
if action == 'a' then
  redis.call('ZADD', key, digits(now + ARGV[3]), ARGV[2])
  redis.call('ZREMRANGEBYSCORE', key, 0, digits(now - 1))
  outlive(ARGV[3])
elseif action == 'd' then
  redis.call('ZREM', key, ARGV[2])
elseif action == 'r' and #reply > 0 then
  notices = {{ARGV[2], ARGV[3]}}
end
