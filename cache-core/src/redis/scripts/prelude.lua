-- Goes in front of every script. Each script uses Redis's
-- clock, and is safe to run twice or late. Times are in milliseconds unless their names say otherwise.

local key = KEYS[1]
local time = redis.call('TIME')
local micros = time[1] * 1e6 + time[2]
local now = math.floor(micros / 1000)

-- Lua would print a large number in exponent form.
local function digits(n)
  return string.format('%.0f', n)
end

-- The time with its fraction, for the field `at`.
local function exact_now()
  return string.format('%.3f', micros / 1000)
end

-- A tag's token: the time in microseconds, and a nonce of 16 hex digits.
local function new_token(nonce)
  return string.format('%010d%06d %s', time[1], time[2], nonce)
end

-- Makes the key live at least this long.
local function outlive(life)
  if redis.call('PTTL', key) < tonumber(life) then
    redis.call('PEXPIRE', key, life)
  end
end

-- Runs a read. A key of another type is deleted, reads as empty, and gives `true` as well.
local function fetch(command, ...)
  local found = redis.pcall(command, key, ...)
  if not found.err then
    return found
  elseif not string.find(found.err, 'WRONGTYPE', 1, true) then
    error(found)
  end
  redis.call('DEL', key)
  return {}, true
end

