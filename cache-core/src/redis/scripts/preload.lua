-- Builds and describes preloaded data. Chunks are read with a plain HGET.
--
-- The key is a hash. `at` is the time of the last clear, and each slot N has:
--   sN        "build chunks born", the current snapshot
--   lN        "token until chunks", the lease and how much its build has written
--   BUILD:I   chunk I of a build. A build is named by the nonce that starts its token.
--   nN        "start head": the position that the snapshot has, and that of the latest change
--   cN:P      the change that follows position P: its own position in 16 digits, and its bytes
-- A position is the time of a change in microseconds, or 0. changes.lua adds and reads changes.
--
-- ARGV  1 slot, 2 action, 3 nonce or token, 4 length of a lease, then:
--   check                                  seize        (takes the lease from any holder)
--   take     5 a snapshot to ignore, or '' (takes it if it is free and there is no snapshot)
--   renew                                  write        5 index, 6 chunk
--   publish  5 channel, 6 notice, 7 born or 0 for now, 8 the position that the snapshot has
--   abandon  5 channel, 6 notice
-- Reply {the caller's token or '', sN or '', age of the snapshot, `at` in microseconds or 0, start, head,
--   for how long a write to the data may still land}

local s, l, action, caller = 's' .. ARGV[1], 'l' .. ARGV[1], ARGV[2], ARGV[3]
local n, c = 'n' .. ARGV[1], 'c' .. ARGV[1] .. ':'
local fields = fetch('HMGET', s, l, 'at', n, 'u')
local start, head = string.match(fields[4] or '', '^(%d+) (%d+)$')
start, head = start or '0', head or '0'
local build, chunks, born = string.match(fields[1] or '', '^(%x+) (%d+) (%d+)$')
local token, deadline, written = string.match(fields[2] or '', '^(%x+) (%d+) (%d+)$')
local mine = token and caller ~= '' and string.sub(token, 1, #caller) == caller

local function drop_chunks(name, count)
  for index = 0, math.min(tonumber(count), 4096) - 1 do
    redis.call('HDEL', key, string.sub(name, 1, 16) .. ':' .. index)
  end
end

local function extend_lease()
  -- A key that holds a snapshot has no expiry. Any other must get one.
  local kept = redis.call('PTTL', key) == -1
  redis.call('HSET', key, l, token .. ' ' .. digits(now + ARGV[4]) .. ' ' .. written)
  if not kept then
    outlive(tonumber(ARGV[4]))
  end
end

-- Drops the changes that a new snapshot has. The later ones were made while it loaded, and stay.
local function restart_log(position)
  while tonumber(start) < tonumber(position) do
    local link = redis.call('HGET', key, c .. start)
    redis.call('HDEL', key, c .. start)
    if not link then
      start, head = position, position
    elseif tonumber(string.sub(link, 1, 16)) > tonumber(position) then
      start = position
      redis.call('HSET', key, c .. start, link)
    else
      start = string.sub(link, 1, 16)
    end
  end
  if head ~= '0' then
    redis.call('HSET', key, n, start .. ' ' .. head)
  end
end

local dead = token and not mine and now >= tonumber(deadline)
local wanted = action == 'seize' or (action == 'take' and (not token or dead) and (not build or build == ARGV[5]))
if wanted and not mine then
  local old, old_written = token, written
  token, written, mine = caller .. time[1] .. time[2], 0, true
  extend_lease()
  if old then
    drop_chunks(old, old_written)
  end
elseif dead or (mine and action == 'abandon') then
  drop_chunks(token, written)
  redis.call('HDEL', key, l)
  mine = false
elseif mine and action == 'renew' then
  extend_lease()
elseif mine and action == 'write' then
  redis.call('HSET', key, string.sub(token, 1, 16) .. ':' .. ARGV[5], ARGV[6])
  written = math.max(tonumber(written), ARGV[5] + 1)
  extend_lease()
elseif mine and action == 'publish' then
  local old, old_chunks = build, chunks
  build, chunks, born = string.sub(token, 1, 16), written, ARGV[7] == '0' and digits(now) or ARGV[7]
  redis.call('HSET', key, s, build .. ' ' .. chunks .. ' ' .. born)
  redis.call('HDEL', key, l)
  redis.call('PERSIST', key)
  restart_log(ARGV[8])
  if old then
    drop_chunks(old, old_chunks)
  end
end

if action == 'publish' or action == 'abandon' then
  notices = {{ARGV[5], ARGV[6]}}
end
reply = {mine and token or '', build and (build .. ' ' .. chunks .. ' ' .. born) or '', math.max(0, now - (born or now)), math.floor((tonumber(fields[3]) or 0) * 1000), start, head, math.max(0, (tonumber(fields[5]) or 0) - now)}
