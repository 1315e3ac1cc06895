-- Runs each command that any script does, so that a missing right shows at start-up.

-- A deletion goes first: once a script has written, Redis lets it go on even when out of memory.
redis.call('DEL', key)
for _, command in ipairs {
  {'EXISTS'}, {'HGET', ''}, {'HMGET', ''}, {'HKEYS'}, {'HLEN'}, {'HDEL', ''}, {'PTTL'}, {'PERSIST'}, {'PEXPIRE', 1},
  {'ZRANGE', 0, 0}, {'ZRANGEBYSCORE', 0, 0}, {'ZCOUNT', 0, 0}, {'ZSCORE', ''}, {'ZMSCORE', ''},
  {'ZREMRANGEBYSCORE', 0, 0}, {'ZREM', ''}, {'ZADD', 'XX', 0, ''}, {'HSET', '', ''}, {'DEL'},
} do
  local reply = redis.pcall(command[1], key, unpack(command, 2))
  if type(reply) == 'table' and reply.err then
    return {err = reply.err .. ' (' .. command[1] .. ')'}
  end
end
return 1
