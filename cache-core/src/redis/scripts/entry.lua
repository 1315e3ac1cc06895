-- Reads entries and tokens, and takes, renews and ends leases: one operation for each key.
--
-- An entry is a hash. Besides `at` and `u` (see invalidate.lua), it has these fields for each slot S.
-- A slot is a version, and then what sets a key's identity, a layer or a value's shape apart.
--   mS  the meta: stamp, id, born, fresh until, usable until, if_error
--   vS  the value, or bS if it is big
--   eS  the id of the slot's first value since an invalidation, once that has been replaced
--   lS  the lease: stamp, nonce, time of issue in microseconds, expiry
--   wS  set while someone waits for the lease
--   oS  how the last awaited lease ended: "d" (declined) or "f" (failed), then the lease
--   n   the number of fields at which expired slots are next removed
-- Numbers are big-endian doubles, which Lua need not parse, and an id or a nonce is 8 bytes. A
-- stamp stands for the tokens of the entry's tags: the time of the newest, and 8 bytes of their sum.
-- The token of a tag or of a `local` value is the field `t`: "microseconds nonce".
--
-- ARGV  for each key a head and a payload, and then the channel. A head is a letter, the version in
--       4 bytes, the rest of the slot, and what the operation unpacks. A text ends with a zero.
--       A Cluster takes KEYS of one slot only, so there the further keys come before the channel.
--       The first of those that the server does not let the script touch ends the reply early.
-- Reply {the time in microseconds, then for each key: 16 * the number of fields + a status, and those fields}

local unpack, pack, sub, call, try = struct.unpack, struct.pack, string.sub, redis.call, redis.pcall
local FAILED, FOUND, GRANTED, SHARED, BUSY, MISSING, OUTDATED, DONE, NOT_YOURS = 0, 1, 2, 3, 4, 5, 6, 7, 8
local BIG, META_SIZE, LEASE_SIZE, FIRST_SWEEP = 65536, 56, 40, 64
-- A meta and a lease both start with a stamp, and then an id or a nonce.
local STAMP_END, ID_START, ID_END, LEASE_EXPIRY, META_USABLE = 16, 17, 24, 33, 41
local M, V, B, E, L, W, O = 'm0', 'v0', 'b0', 'e0', 'l0', 'w0', 'o0'

-- Each operation gives a status, a number of fields, and those fields. Its first write is a `try`,
-- so that being out of memory fails no other operation.
local function refused(outcome)
  return type(outcome) == 'table'
end

-- Release 0.1 kept every layer of one name in the slot of its version. This moves such an entry.
local function adopt(version)
  local old = call('HMGET', key, 'm' .. version, 'v' .. version, 'b' .. version)
  local value = old[2] or old[3]
  if old[1] and value and sub(value, 1, 1) == '\1' and not refused(try('HSET', key, M, old[1], old[2] and V or B, value)) then
    call('HDEL', key, 'm' .. version, 'v' .. version, 'b' .. version)
    return old[1], old[2]
  end
end

-- Hits come in runs, and so do misses. After a hit, the short way for a missing key is not tried.
local last_was_found

-- Takes: [p]eek, [l]ease, [s]hare the lease, or peek at [a]ny stamp.
-- The payload is a meta that the caller has rejected, or ''.
-- Fields, as far as there is anything to tell: mS, vS, eS, lS unless it was issued just now, oS, at, u.
local function read(head, start, rejected, version)
  local take, only_fresh, stamp_is_new, adopts, stamp, max_age, waiting_since, have, nonce, length, key_life =
    unpack('>c1BBBc16ddc8c8ds', head, start)
  local wants_lease = take == 'l' or take == 's'
  if wants_lease and not last_was_found and call('EXISTS', key) == 0 then
    -- The time is in the lease, so that a late copy of this request cannot revive a dead one.
    local written = try('HSET', key, L, pack('>c16c8dd', stamp, nonce, micros, now + length))
    if refused(written) then
      return FAILED, 1, written.err
    end
    call('PEXPIRE', key, key_life)
    return GRANTED, 0
  end

  local fields, replaced = fetch('HMGET', M, V, E)
  local meta, value = fields[1] or (replaced and '?'), fields[2]
  last_was_found = fields[1]
  if not meta and adopts == 1 then
    meta, value = adopt(version)
  end
  if meta == rejected then
    meta, value = false, false
  elseif meta and #meta ~= META_SIZE then
    value = false
  elseif meta then
    local its_stamp, id, born, fresh, usable = unpack('>c16c8ddd', meta)
    if its_stamp == stamp or take == 'a' then
      -- The caller may have this value already.
      value = id ~= have and value
      local deadline = math.min(only_fresh == 1 and fresh or usable, born + max_age)
      -- What was loaded while the caller waited is its answer, even if it was not to be kept.
      if now < deadline or (waiting_since > 0 and born >= waiting_since) then
        return FOUND, fields[3] and 3 or 2, meta, value, fields[3]
      end
    elseif stamp_is_new == 0 and unpack('>d', meta) > unpack('>d', stamp) then
      return OUTDATED, 0
    else
      meta, value = false, false
    end
  end

  local others = call('HMGET', key, L, O, 'at', 'u')
  local lease, live = others[1], false
  if lease and #lease == LEASE_SIZE and now < unpack('>d', lease, LEASE_EXPIRY) then
    if stamp_is_new == 0 and unpack('>d', lease) > unpack('>d', stamp) then
      return OUTDATED, 0
    end
    live = (sub(lease, 1, STAMP_END) == stamp or take == 'a') and lease
  end
  local status, written = GRANTED, nil
  if not wants_lease then
    status = live and BUSY or MISSING
  elseif not live then
    written = try('HSET', key, L, pack('>c16c8dd', stamp, nonce, micros, now + length))
    -- Redis takes this even when it is out of memory, and would then let the rest of the call write too.
    if not refused(written) then
      outlive(key_life)
    end
  elseif sub(live, ID_START, ID_END) ~= nonce then
    status, written = take == 's' and SHARED or BUSY, try('HSET', key, W, '1')
  end
  if refused(written) then
    return FAILED, 1, written.err
  end
  return status, 7, meta, value, fields[3], live, others[2], others[3], others[4]
end

-- Removes the slots that hold neither a value nor a lease any more. A key that many identities
-- share never expires while one of them is in use.
local function sweep(count)
  if count < math.max(FIRST_SWEEP, tonumber(call('HGET', key, 'n')) or 0) then
    return
  end
  for _, field in ipairs(call('HKEYS', key)) do
    local slot = string.match(field, '^[mlo](%d.*)')
    if slot then
      local found = call('HMGET', key, 'm' .. slot, 'l' .. slot)
      local meta, lease, ends = found[1], found[2], 0
      if meta and #meta == META_SIZE then
        local usable, if_error = unpack('>dd', meta, META_USABLE)
        ends = usable + if_error
      end
      if lease and #lease == LEASE_SIZE then
        ends = math.max(ends, (unpack('>d', lease, LEASE_EXPIRY)))
      end
      if ends < now - 1000 then
        call('HDEL', key, 'm' .. slot, 'v' .. slot, 'b' .. slot, 'e' .. slot, 'l' .. slot, 'w' .. slot, 'o' .. slot)
      end
    end
  end
  call('HSET', key, 'n', 2 * call('HLEN', key))
end

-- Settles a lease, for its holder only. One who never heard its time of issue gives zero.
-- Actions: re[n]ew, [f]ill, [h]and to those who wait, [d]ecline, [e]rror, [a]bandon.
-- The payload is the value, and the head ends with the notice. Field: eS, if there is one.
local function settle(action, head, start, value)
  local nonce, issued, id, age, fresh, usable, if_error, life, notice = unpack('>c8dc8dddds', head, start)
  -- Most often, the lease is all that the key holds.
  local is_bare = try('HLEN', key) == 1
  local lease, awaited, meta, first = is_bare and call('HGET', key, L)
  if not lease then
    local fields = fetch('HMGET', L, W, M, E)
    lease, awaited, meta, first = fields[1], fields[2], fields[3], fields[4]
  end
  local stamp, its_nonce, its_issue
  if lease and #lease == LEASE_SIZE then
    stamp, its_nonce, its_issue = unpack('>c16c8d', lease)
  end
  if its_nonce ~= nonce or (issued > 0 and issued ~= its_issue) then
    -- A fill that runs twice finds its own entry.
    return action == 'f' and meta and sub(meta, ID_START, ID_END) == id and DONE or NOT_YOURS, first and 1 or 0, first
  end

  local has_value = meta and #meta == META_SIZE
  if action == 'n' then
    call('HSET', key, L, sub(lease, 1, LEASE_EXPIRY - 1) .. pack('>d', now + life))
    outlive(life)
    return DONE, 0
  elseif action == 'f' or (action == 'h' and awaited and not (has_value and now < unpack('>d', meta, META_USABLE))) then
    local is_big, born = #value > BIG, now - age
    local written = try('HSET', key, M, pack('>c16c8dddd', stamp, id, born, born + fresh, born + usable, if_error), is_big and B or V, value)
    if refused(written) then
      return FAILED, 1, written.err
    elseif has_value and not first then
      first = sub(meta, ID_START, ID_END)
      call('HSET', key, E, first)
    end
    if is_bare then
      call('HDEL', key, L)
    else
      call('HDEL', key, L, W, O, is_big and V or B)
    end
    -- Other slots, and what is remembered of an invalidation, may need the key for longer.
    local count = is_bare and 2 or call('HLEN', key)
    if action == 'f' and count == (first and 3 or 2) then
      call('PEXPIRE', key, life)
    elseif action == 'f' then
      outlive(life)
      sweep(count)
    end
  else
    -- `w` goes first: once a script has written, Redis lets it go on even when out of memory.
    call('HDEL', key, W)
    if awaited and (action == 'd' or action == 'e') then
      call('HSET', key, O, (action == 'd' and 'd' or 'f') .. lease)
    end
    if action == 'd' then
      call('HDEL', key, L, M, V, B, E)
    else
      call('HDEL', key, L)
    end
  end
  if awaited or (action == 'd' and meta) then
    notices = notices or {}
    notices[#notices + 1] = {ARGV[#ARGV], sub(head, notice)}
  end
  return DONE, first and 1 or 0, first
end

local TOKEN_SIZE = 33

local function is_token(text)
  return text and #text == TOKEN_SIZE and string.match(text, '^%d+ %x+$')
end

-- Reads a [t]oken, and makes one if there is none. Fields: t, at, u; or s, sat, u, p. See pattern.lua.
local function token(head, start)
  local nonce, life = unpack('c16s', head, start)
  local fields = fetch('HMGET', 't', 'at', 'u', 's', 'p', 'sat')
  local found, patterns = fields[1] or fields[4], not fields[1] and fields[5]
  for line in string.gmatch(patterns or '', '[^\n]+') do
    found = is_token(sub(line, 1, TOKEN_SIZE)) and found
  end
  if not is_token(found) then
    found, patterns = new_token(nonce), false
    local written = try('HSET', key, 't', found)
    if refused(written) then
      return FAILED, 1, written.err
    end
  end
  outlive(life)
  return DONE, 4, found, patterns and fields[6] or fields[2], fields[3], patterns
end

-- [G]ets two fields, and makes the key live at least so long.
local function get(head, start)
  local one, other, life = unpack('sss', head, start)
  local fields = fetch('HMGET', one, other)
  if life ~= '0' and call('PTTL', key) >= 0 then
    outlive(life)
  end
  return DONE, 2, fields[1], fields[2]
end

local count, version, suffix = 1, 0, ''
reply = {micros}

local function answer(status, size, ...)
  reply[count + 1] = 16 * size + status
  for nth = 1, size do
    reply[count + 1 + nth] = select(nth, ...) or false
  end
  count = count + 1 + size
end

local total = #KEYS > 1 and #KEYS or #ARGV / 3

local function run_all()
  for i = 1, total do
    key = KEYS[i] or ARGV[2 * total + i - 1]
    local head, payload = ARGV[2 * i - 1], ARGV[2 * i]
    local action, its_version, its_suffix, start = unpack('>c1I4s', head)
    if its_version ~= version or its_suffix ~= suffix then
      version, suffix = its_version, its_suffix
      local slot = digits(version) .. suffix
      M, V, B, E, L, W, O = 'm' .. slot, 'v' .. slot, 'b' .. slot, 'e' .. slot, 'l' .. slot, 'w' .. slot, 'o' .. slot
    end
    if action == 'r' then
      answer(read(head, start, payload, suffix ~= '' and digits(version)))
    elseif action == 't' then
      answer(token(head, start))
    elseif action == 'g' then
      answer(get(head, start))
    else
      answer(settle(action, head, start, payload))
    end
  end
end

if total > #KEYS then
  -- The notices of the operations that have run must still go out.
  pcall(run_all)
else
  run_all()
end
