-- Merges what a node knows of the caches that operators have turned off or on. The later change wins.
--
-- The key is a hash from a cache's name to a number: twice the time of the change in microseconds,
-- plus one if the cache is off. It has no expiry while any cache is off.
--
-- ARGV  1 channel, 2 notice, 3 how long a cache that is on again stays listed, 4.. name, number
-- Reply {the time in microseconds, [name, number]..}

local memory = tonumber(ARGV[3])

local function is_forgotten(number)
  return number % 2 == 0 and number / 2000 < now - memory
end

fetch('HMGET', '')
-- This removes nothing. Once a script has written, Redis lets it go on even when out of memory.
redis.call('HDEL', key, '')
for i = 4, #ARGV, 2 do
  local name, number = ARGV[i], tonumber(ARGV[i + 1])
  if number > (tonumber(redis.call('HGET', key, name)) or 0) and not is_forgotten(number) then
    redis.call('HSET', key, name, ARGV[i + 1])
    notices = {{ARGV[1], ARGV[2]}}
  end
end

local switches, is_any_off = {}, false
for _, name in ipairs(redis.call('HKEYS', key)) do
  local number = tonumber(redis.call('HGET', key, name)) or 0
  if is_forgotten(number) then
    redis.call('HDEL', key, name)
  else
    switches[#switches + 1] = name
    switches[#switches + 1] = number
    is_any_off = is_any_off or number % 2 == 1
  end
end
if is_any_off then
  redis.call('PERSIST', key)
elseif notices then
  redis.call('PEXPIRE', key, ARGV[3])
end
reply = {micros, switches}
