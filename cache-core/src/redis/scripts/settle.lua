-- Renews or ends a lease, for its holder only. read.lua describes the key.
--
-- ARGV  1 version
--       2 the lease's token, or the nonce that it starts with
--       3 action: renew, fill, hand (to those who wait), decline, fail or abandon
--   renew:      4 length of a lease
--   the others: 4 channel, 5 notice
--   fill, hand: 6 id of the entry, 7 value, 8 fresh for, 9 usable for, 10 if_error, 11 life of the key
-- Reply 1, or 0 if the lease is not the caller's

local version, action = ARGV[1], ARGV[3]
local m, v, l, w, o = 'm' .. version, 'v' .. version, 'l' .. version, 'w' .. version, 'o' .. version
local fields = fetch('HMGET', l, w, m)
local awaited, meta = fields[2], fields[3]
local token, stamp = string.match(fields[1] or '', '^(%x+) (%x+) ')

if not token or string.sub(token, 1, #ARGV[2]) ~= ARGV[2] then
  -- A fill that runs twice finds its own entry.
  return (action == 'fill' and meta and string.sub(meta, 1, 16) == ARGV[6]) and 1 or 0
end

if action == 'renew' then
  redis.call('HSET', key, l, token .. ' ' .. stamp .. ' ' .. digits(now + ARGV[4]))
  outlive(tonumber(ARGV[4]))
  return 1
end

local function store()
  local times = string.format(' %.0f %.0f %.0f ', now, now + ARGV[8], now + ARGV[9])
  redis.call('HSET', key, m, ARGV[6] .. ' ' .. stamp .. times .. ARGV[10], v, ARGV[7])
  redis.call('HDEL', key, l, w, o)
end

if action == 'fill' then
  store()
  -- Other versions, and the time of an invalidation, may need the key for longer.
  if redis.call('HLEN', key) == 2 then
    redis.call('PEXPIRE', key, ARGV[11])
  else
    outlive(tonumber(ARGV[11]))
  end
elseif action == 'hand' and awaited and now >= tonumber(string.match(meta or '', ' (%d+) %d+$') or 0) then
  store()
else
  -- `w` goes first: once a script has written, Redis lets it go on even when out of memory.
  redis.call('HDEL', key, w)
  if awaited and (action == 'decline' or action == 'fail') then
    redis.call('HSET', key, o, string.sub(action, 1, 1) .. token)
  end
  if action == 'decline' then
    redis.call('HDEL', key, l, m, v)
  else
    redis.call('HDEL', key, l)
  end
end

if awaited or (action == 'decline' and meta) then
  announce(ARGV[4], ARGV[5])
end
return 1
