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

local unpack, pack, sub, call, try = struct.unpack, struct.pack, string.sub, redis.call, redis.pcall
local FAILED, FOUND, GRANTED, SHARED, BUSY, MISSING, OUTDATED, DONE, NOT_YOURS = 0, 1, 2, 3, 4, 5, 6, 7, 8
local BIG = 65536
local version, M, V, B, L, W, O = 0, 'm0', 'v0', 'b0', 'l0', 'w0', 'o0'
local count = 1
reply = {micros}

-- The operations are blocks that end with `break`, since functions would be made anew for each
-- call. Each one's first write is a `try`, so that being out of memory fails no other operation.
for i = 1, #KEYS do
  key = KEYS[i]
  local head, payload = ARGV[2 * i - 1], ARGV[2 * i]
  local action, its_version = unpack('>c1I4', head)
  if its_version ~= version then
    version = its_version
    local n = string.format('%d', version)
    M, V, B, L, W, O = 'm' .. n, 'v' .. n, 'b' .. n, 'l' .. n, 'w' .. n, 'o' .. n
  end
  local status, size, written
  reply[count + 1] = FAILED

  -- Reads. Takes: [p]eek, [l]ease, [s]hare the lease, or peek at [a]ny stamp.
  -- The payload is an mN that the caller could not read, or ''.
  -- Fields, as far as there is anything to tell: mN, vN, lN unless it was issued just now, oN, at.
  while action == 'r' do
    local take, only_fresh, stamp_is_new, stamp, max_age, waiting_since, have, rest = unpack('>c1BBc16ddc8', head, 6)
    local wants_lease = take == 'l' or take == 's'
    local exists = not wants_lease or call('EXISTS', key) == 1
    local live = false
    status, size = MISSING, 0
    if exists then
      local fields, replaced = fetch('HMGET', M, V, L, O, 'at')
      local meta, value, lease = fields[1] or (replaced and '?') or false, fields[2] or false, fields[3] or false
      if meta == payload then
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
            status, size, reply[count + 2], reply[count + 3] = FOUND, 2, meta, value
            break
          end
        elseif stamp_is_new == 0 and unpack('>d', meta) > unpack('>d', stamp) then
          status = OUTDATED
          break
        else
          meta, value = false, false
        end
      end
      if lease and #lease == 40 and now < unpack('>d', lease, 33) then
        if stamp_is_new == 0 and unpack('>d', lease) > unpack('>d', stamp) then
          status = OUTDATED
          break
        end
        live = (sub(lease, 1, 16) == stamp or take == 'a') and lease
      end
      size, reply[count + 2], reply[count + 3], reply[count + 4] = 5, meta, value, live
      reply[count + 5], reply[count + 6] = fields[4] or false, tonumber(fields[5]) or 0
    end
    if not wants_lease then
      status = live and BUSY or MISSING
      break
    end
    local nonce, length = unpack('c8s', head, rest)
    if not live then
      -- The time is in the lease, so that a late copy of this request cannot revive a dead one.
      status, written = GRANTED, try('HSET', key, L, pack('>c16c8dd', stamp, nonce, micros, now + length))
      if type(written) == 'table' then
        break
      elseif exists then
        outlive(length)
      else
        call('PEXPIRE', key, length)
      end
    elseif sub(live, 17, 24) == nonce then
      status = GRANTED
    else
      status, written = take == 's' and SHARED or BUSY, try('HSET', key, W, '1')
    end
    break
  end

  -- Settles a lease, for its holder only. One who never heard its time of issue gives zero.
  -- Actions: re[n]ew, [f]ill, [h]and to those who wait, [d]ecline, [e]rror, [a]bandon.
  -- The payload is the value, and the head ends with the notice.
  while action ~= 'r' do
    local nonce, issued, id, fresh, usable, if_error, life, rest = unpack('>c8dc8ddds', head, 6)
    -- Most often, the lease is all that the key holds.
    local is_bare = try('HLEN', key) == 1
    local lease, awaited, meta = is_bare and call('HGET', key, L)
    if not is_bare then
      local fields = fetch('HMGET', L, W, M)
      lease, awaited, meta = fields[1], fields[2], fields[3]
    end
    local stamp, its_nonce, its_issue
    if lease and #lease == 40 then
      stamp, its_nonce, its_issue = unpack('>c16c8d', lease)
    end
    status, size = DONE, 0
    if its_nonce ~= nonce or (issued > 0 and issued ~= its_issue) then
      -- A fill that runs twice finds its own entry.
      status = action == 'f' and meta and sub(meta, 17, 24) == id and DONE or NOT_YOURS
      break
    elseif action == 'n' then
      call('HSET', key, L, sub(lease, 1, 32) .. pack('>d', now + life))
      outlive(life)
      break
    elseif action == 'f' or (action == 'h' and awaited and not (meta and #meta == 56 and now < unpack('>d', meta, 41))) then
      local is_big = #payload > BIG
      meta = pack('>c16c8dddd', stamp, id, now, now + fresh, now + usable, if_error)
      written = try('HSET', key, M, meta, is_big and B or V, payload)
      if type(written) == 'table' then
        break
      elseif is_bare then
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
      notices = notices or {}
      notices[#notices + 1] = {ARGV[#ARGV], sub(head, rest)}
    end
    break
  end

  if type(written) == 'table' then
    status, reply[count + 2], size = FAILED, written.err, 1
    reply[count + 3], reply[count + 4], reply[count + 5], reply[count + 6] = nil
  end
  reply[count + 1], count = 16 * size + status, count + 1 + size
end
