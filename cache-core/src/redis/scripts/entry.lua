-- Reads entries, and takes, renews and ends their leases: one operation for each key.
--
-- An entry is a hash. `at` is the time of its last invalidation, and each version N of the code has:
--   mN  stamp, id, born, fresh until, usable until, if_error    vN  the value, or bN if it is big
--   lN  the lease: stamp, nonce, time of issue, expiry          wN  set while someone waits
--   oN  how the last awaited lease ended: "d" (declined) or "f" (failed), then the lease
-- Numbers are big-endian doubles, which Lua need not parse, and an id or a nonce is 8 bytes. A
-- stamp stands for the tokens of the entry's tags: the time of the newest, and 8 bytes of their sum.
--
-- ARGV  for each key a head and a payload, and then the channel. A head is a letter, N in 4 bytes,
--       and what the operation unpacks. A duration that Redis needs is text that ends with a zero.
-- Reply {the time in microseconds, then for each key: 16 * the number of fields + a status, and those fields}

local unpack, pack, sub, call = struct.unpack, struct.pack, string.sub, redis.call
local FAILED, FOUND, GRANTED, SHARED, BUSY, MISSING, OUTDATED, DONE, NOT_YOURS = 0, 1, 2, 3, 4, 5, 6, 7, 8
local BIG = 65536
local reply, count = {micros}, 1
local version, M, V, B, L, W, O = 0, 'm0', 'v0', 'b0', 'l0', 'w0', 'o0'

-- The time is in the lease, so that a late copy of a request cannot revive a dead one.
local function take_lease(stamp, nonce, length)
  call('HSET', key, L, pack('>c16c8dd', stamp, nonce, micros, now + length))
  return length
end

-- Takes: [p]eek, [l]ease, [s]hare the lease, or peek at [a]ny stamp.
-- The payload is an mN that the caller could not read, or ''.
-- Fields, as far as there is anything to tell: mN, vN, lN unless it was issued just now, oN, at.
local function read(head, unreadable)
  local take, only_fresh, stamp_is_new, stamp, max_age, waiting_since, have, rest = unpack('>c1BBc16ddc8', head, 6)
  local wants_lease = take == 'l' or take == 's'
  if wants_lease and call('EXISTS', key) == 0 then
    call('PEXPIRE', key, take_lease(stamp, unpack('c8s', head, rest)))
    return GRANTED, 0
  end
  local fields, replaced = fetch('HMGET', M, V, L, O, 'at')
  local meta, value = fields[1] or (replaced and '?') or false, fields[2] or false
  if meta == unreadable then
    meta, value = false, false
  elseif meta and #meta ~= 56 then
    value = false
  elseif meta then
    local its_stamp, id, born, fresh, usable = unpack('>c16c8ddd', meta)
    if its_stamp == stamp or take == 'a' then
      -- The caller has this value already.
      value = id ~= have and value
      local deadline = math.min(only_fresh == 1 and fresh or usable, born + max_age)
      -- What was loaded while the caller waited is its answer, even if it was not to be kept.
      if now < deadline or (waiting_since > 0 and born >= waiting_since) then
        reply[count + 2], reply[count + 3] = meta, value
        return FOUND, 2
      end
    elseif stamp_is_new == 0 and unpack('>d', meta) > unpack('>d', stamp) then
      return OUTDATED, 0
    else
      meta, value = false, false
    end
  end

  local lease, live = fields[3] or false, false
  if lease and #lease == 40 and now < unpack('>d', lease, 33) then
    if stamp_is_new == 0 and unpack('>d', lease) > unpack('>d', stamp) then
      return OUTDATED, 0
    end
    live = sub(lease, 1, 16) == stamp or take == 'a'
  end
  local status = live and BUSY or MISSING
  if wants_lease then
    local nonce, length = unpack('c8s', head, rest)
    if not live then
      outlive(take_lease(stamp, nonce, length))
      status, lease = GRANTED, false
    elseif sub(lease, 17, 24) == nonce then
      status = GRANTED
    else
      status = take == 's' and SHARED or BUSY
      call('HSET', key, W, '1')
    end
  end
  reply[count + 2], reply[count + 3], reply[count + 4] = meta, value, lease
  reply[count + 5], reply[count + 6] = fields[4] or false, tonumber(fields[5]) or 0
  return status, 5
end

-- For the lease's holder only. One who never heard its time of issue gives zero.
-- Actions: re[n]ew, [f]ill, [h]and to those who wait, [d]ecline, [e]rror, [a]bandon.
-- The payload is the value, and the head ends with the notice.
local function settle(head, value, action)
  local nonce, issued, id, fresh, usable, if_error, life, rest = unpack('>c8dc8ddds', head, 6)
  -- Most often, the lease is all that the key holds.
  local is_bare = redis.pcall('HLEN', key) == 1
  local lease, awaited, meta = is_bare and call('HGET', key, L)
  if not is_bare then
    local fields = fetch('HMGET', L, W, M)
    lease, awaited, meta = fields[1], fields[2], fields[3]
  end
  local stamp, its_nonce, its_issue
  if lease and #lease == 40 then
    stamp, its_nonce, its_issue = unpack('>c16c8d', lease)
  end
  if its_nonce ~= nonce or (issued > 0 and issued ~= its_issue) then
    -- A fill that runs twice finds its own entry.
    return action == 'f' and meta and sub(meta, 17, 24) == id and DONE or NOT_YOURS, 0
  elseif action == 'n' then
    call('HSET', key, L, sub(lease, 1, 32) .. pack('>d', now + life))
    outlive(life)
    return DONE, 0
  end

  if action == 'f' or (action == 'h' and awaited and not (meta and #meta == 56 and now < unpack('>d', meta, 41))) then
    local is_big = #value > BIG
    call('HSET', key, M, pack('>c16c8dddd', stamp, id, now, now + fresh, now + usable, if_error), is_big and B or V, value)
    if is_bare then
      call('HDEL', key, L)
    else
      call('HDEL', key, L, W, O, is_big and V or B)
    end
    -- Other versions, and the time of an invalidation, may need the key for longer.
    if action == 'f' and (is_bare or call('HLEN', key) == 2) then
      call('PEXPIRE', key, life)
    elseif action == 'f' then
      outlive(life)
    end
  else
    -- `w` goes first: once a script has written, Redis lets it go on even when out of memory.
    call('HDEL', key, W)
    if awaited and (action == 'd' or action == 'e') then
      call('HSET', key, O, (action == 'd' and 'd' or 'f') .. lease)
    end
    if action == 'd' then
      call('HDEL', key, L, M, V, B)
    else
      call('HDEL', key, L)
    end
  end
  if awaited or (action == 'd' and meta) then
    announce(ARGV[#ARGV], sub(head, rest))
  end
  return DONE, 0
end

for i = 1, #KEYS do
  local head = ARGV[2 * i - 1]
  local action, its_version = unpack('>c1I4', head)
  if its_version ~= version then
    version = its_version
    local n = string.format('%d', version)
    M, V, B, L, W, O = 'm' .. n, 'v' .. n, 'b' .. n, 'l' .. n, 'w' .. n, 'o' .. n
  end
  -- An error, such as being out of memory, is the one operation's alone.
  key, reply[count + 1] = KEYS[i], FAILED
  local ok, status, fields = pcall(action == 'r' and read or settle, head, ARGV[2 * i], action)
  if not ok then
    reply[count + 2] = type(status) == 'table' and status.err or status
    status, fields = FAILED, 1
  end
  reply[count + 1], count = 16 * fields + status, count + 1 + fields
end
return reply
