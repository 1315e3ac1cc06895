-- Empties the hash of an entry, a tag or preloaded data, and tells every node. Two fields may stay:
--   at  the time of this invalidation, with a fraction
--   u   until when a write whose outcome is unknown may still land
--
-- ARGV  1 channel, 2 notice, 3 how long to remember `at`, 4 for how long this write may still land
--   to take an entry's lease as well: 5 slot, 6 stamp, 7 nonce, 8 length of a lease
-- Reply {the lease as entry.lua describes it or '', for how long any write may still land}

local doubt = math.max(tonumber(ARGV[4]), (tonumber(fetch('HMGET', 'u')[1]) or 0) - now)
local life = math.max(tonumber(ARGV[3]), doubt, tonumber(ARGV[8] or 0))
reply = {'', doubt}
if life == 0 then
  redis.call('DEL', key)
else
  local fields = fetch('HKEYS')
  -- This removes nothing. Once a script has written, Redis lets it go on even when out of memory.
  redis.call('HDEL', key, '')
  -- The key is never absent on the way, which would fail while its slot migrates.
  redis.call('HSET', key, 'at', exact_now())
  for _, field in ipairs(fields) do
    if field ~= 'at' then
      redis.call('HDEL', key, field)
    end
  end
  if doubt > 0 then
    redis.call('HSET', key, 'u', digits(now + doubt))
  end
  if ARGV[5] then
    reply[1] = struct.pack('>c16c8dd', ARGV[6], ARGV[7], micros, now + ARGV[8])
    redis.call('HSET', key, 'l' .. ARGV[5], reply[1])
  end
  redis.call('PEXPIRE', key, digits(life))
end
notices = {{ARGV[1], ARGV[2]}}
