-- Reads an entry, or takes its lease, or notes that someone waits for the lease.
--
-- The key is a hash. `at` is the time of its last invalidation, and each version N has:
--   mN  "id stamp born fresh_until usable_until if_error"      vN  the value
--   lN  "token stamp until", the lease                         wN  set while someone waits
--   oN  how the last awaited lease ended: "d" (declined) or "f" (failed), then its token
--
-- ARGV  1 version
--       2 stamp of the caller's tags; stamps sort by their newest token. To peek at any, ''
--       3 three flags: [f]resh or [u]sable; [p]eek, [l]ease or [s]hare; tokens [n]ew or [o]ld
--       4 the greatest age that the caller accepts
--       5 nonce, 16 characters
--       6 length of a lease
--       7 id of the caller's copy, whose value need not be sent; or ''
--       8 an mN that the caller could not read; or ''
--       9 when the caller began to wait; or 0
-- Reply {status, now, mN, vN} and, for a lease, {.., token, until, oN, at}
--       1 found, 2 granted, 3 shared, 4 busy, 5 missing, 6 the caller's tokens may be outdated

local version, stamp = ARGV[1], ARGV[2]
local want, take, tokens = string.match(ARGV[3], '(.)(.)(.)')
local fields, replaced = fetch('HMGET', 'm' .. version, 'v' .. version, 'l' .. version, 'o' .. version, 'at')
local meta, value = fields[1] or (replaced and '?') or false, fields[2] or false

if meta then
  local id, its_stamp, born, fresh, usable = string.match(meta, '^(%x+) (%x+) (%d+) (%d+) (%d+) %d+$')
  if meta == ARGV[8] then
    meta, value = false, false
  elseif not id then
    value = false
  elseif its_stamp ~= stamp and stamp ~= '' then
    if tokens == 'o' and its_stamp > stamp then
      return {6, now}
    end
    meta, value = false, false
  else
    if id == ARGV[7] then
      value = false
    end
    born = tonumber(born)
    local since = tonumber(ARGV[9])
    local deadline = math.min(tonumber(want == 'f' and fresh or usable), born + ARGV[4])
    -- What was loaded while the caller waited is its answer, even if it was not to be kept.
    if now < deadline or (since > 0 and born >= since) then
      return {1, now, meta, value}
    end
  end
end

local token, its_stamp, deadline = string.match(fields[3] or '', '^(%x+) (%x+) (%d+)$')
local live = token and now < tonumber(deadline)
if live and tokens == 'o' and its_stamp > stamp then
  return {6, now}
end
live = live and (its_stamp == stamp or stamp == '')

local status
if take == 'p' then
  status = live and 4 or 5
elseif not live then
  -- The time is in the token, so that a late copy of this request cannot revive a dead one.
  status, token, deadline = 2, ARGV[5] .. time[1] .. time[2], digits(now + ARGV[6])
  redis.call('HSET', key, 'l' .. version, token .. ' ' .. stamp .. ' ' .. deadline)
  outlive(tonumber(ARGV[6]))
elseif string.sub(token, 1, 16) == ARGV[5] then
  status = 2
else
  status = take == 's' and 3 or 4
  redis.call('HSET', key, 'w' .. version, 1)
end
return {status, now, meta, value, token or false, tonumber(deadline) or 0, fields[4] or false, tonumber(fields[5]) or 0}
