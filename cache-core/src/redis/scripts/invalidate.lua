-- Empties the hash of an entry, a tag or preloaded data, and tells every node.
--
-- ARGV  1 channel, 2 notice
--       3 how long to remember the time of this invalidation
--   to take the entry's lease as well: 4 version, 5 stamp, 6 nonce, 7 length of a lease
-- Reply the lease as entry.lua describes it, or 1

local life = math.max(tonumber(ARGV[3]), tonumber(ARGV[7] or 0))
reply = 1
if life == 0 then
  redis.call('DEL', key)
else
  local fields = fetch('HKEYS')
  -- This removes nothing. Once a script has written, Redis lets it go on even when out of memory.
  redis.call('HDEL', key, '')
  -- The key is never absent on the way, which would fail while its slot migrates.
  redis.call('HSET', key, 'at', digits(now))
  for _, field in ipairs(fields) do
    if field ~= 'at' then
      redis.call('HDEL', key, field)
    end
  end
  if ARGV[4] then
    reply = struct.pack('>c16c8dd', ARGV[5], ARGV[6], micros, now + ARGV[7])
    redis.call('HSET', key, 'l' .. ARGV[4], reply)
  end
  redis.call('PEXPIRE', key, life)
end
notices = {{ARGV[1], ARGV[2]}}
