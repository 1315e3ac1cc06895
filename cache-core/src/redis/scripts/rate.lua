-- Admits requests so that no window of the period has more than the limit.
--
-- The key is a hash:
--   max  the operator's limit
--   log  the sum of the counts, and then buckets, oldest first: the time of the bucket's last
--        admission, and its count. All are big-endian doubles, and times are in microseconds.
-- A bucket spans a 64th of the period, and all of it counts until a period after its last admission.
-- So the log is short whatever the limit, and errs only towards admitting too few.
--
-- ARGV  1 limit, 2 period, 3 how many to admit, 4 how many of them can wait, 5 for how long
--       6 the operator's new limit, '-' to clear it, or ''
-- Reply {how many are admitted, after what wait, the time until there is room again,
--        the limit, how many count against it now, 1 if the limit is the operator's}

local NUMBER, BUCKET, BUCKETS = 8, 16, 64
local period, want, patient, patience = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local fields = fetch('HMGET', 'log', 'max')
local log, pinned = fields[1], tonumber(fields[2])
if not log or #log % BUCKET ~= NUMBER then
  log = struct.pack('>d', 0)
end
local total, oldest = struct.unpack('>d', log)
local newest, newest_count = 0, 0
if #log > NUMBER then
  newest, newest_count = struct.unpack('>dd', log, #log - BUCKET + 1)
end

if ARGV[6] == '-' then
  pinned = nil
  redis.call('HDEL', key, 'max')
elseif ARGV[6] ~= '' then
  pinned = tonumber(ARGV[6])
  redis.call('HSET', key, 'max', pinned)
  redis.call('PERSIST', key)
end
local limit = pinned or tonumber(ARGV[1])

-- Drops the buckets that have run out by `time`, and then those that must, to get under `most`.
-- Gives the time by which they all have.
local function make_room(time, most)
  while oldest <= #log do
    local last, count = struct.unpack('>dd', log, oldest)
    if last + period > time and total < most then
      return time
    end
    time, total, oldest = math.max(time, last + period), total - count, oldest + BUCKET
  end
  total = 0
  return time
end

make_room(micros, math.huge)
local used = total
-- Admissions never go back in time, so one that was promised for later keeps its turn.
local at = limit == 0 and micros + period or make_room(math.max(micros, newest), limit)
local admitted, room_at = 0, at
if limit > 0 and at - micros <= patience then
  admitted = math.min(at == micros and want or patient, limit - total)
end

if admitted > 0 then
  local kept, count, span = #log, admitted, period / BUCKETS
  if oldest <= #log and math.floor(newest / span) == math.floor(at / span) then
    kept, count = #log - BUCKET, count + newest_count
  end
  total, used, newest = total + admitted, used + admitted, at
  log = struct.pack('>d', total) .. string.sub(log, oldest, kept) .. struct.pack('>dd', at, count)
  redis.call('HSET', key, 'log', log)
  oldest = NUMBER + 1
  room_at = make_room(at, limit)
end
if not pinned and (admitted > 0 or ARGV[6] == '-') then
  outlive(digits(math.max(newest + period - micros, 0) / 1000 + 2))
end
return {admitted, at - micros, room_at - micros, limit, used, pinned and 1 or 0}
