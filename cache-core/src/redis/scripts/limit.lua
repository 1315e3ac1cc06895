-- Applies a batch of one node's operations to a limit, then hands free permits to those who wait.
--
-- The key is a sorted set, with one band of scores for each kind of member. A CLAIM is its id
-- (16 characters), its node (16), the time of its request (12) and its label.
--   max     -1 - the operator's limit
--   hCLAIM  when the permit expires
--   wCLAIM  WAITS + when the place in the queue expires
--   rCLAIM  REVOKED + when its holder can no longer restore it
--   qCLAIM  QUEUE + position
--
-- ARGV  1 limit, 2 length of a lease, 3 length of the queue, 4 prefix of the nodes' channels
--       5 one letter for each operation, whose argument follows from 6 on:
--         t  take a permit now         w  take one, or join or stay in the queue
--         n  renew a permit            x  give back a permit    y  give back a permit or a place
--         r  revoke a permit           s  set the limit         c  clear the operator's limit
--         l  list the holders
-- Reply {answers, time until a permit expires or -1, limit, held, queued, {[hCLAIM, time left]..},
--       1 if the limit is an operator's}
--       with one letter for each operation: [H]eld, [Q]ueued, [F]ull, queue [B]locked, [L]ost, or -

local WAITS, REVOKED, QUEUE = 1e13, 2e13, 3e13
local max, lease, ops = tonumber(ARGV[1]), tonumber(ARGV[2]), ARGV[5]
local expiry = digits(now + lease)

local lowest = fetch('ZRANGE', 0, 0, 'WITHSCORES')
local pinned = lowest[1] == 'max'
if pinned then
  max = -1 - lowest[2]
end
local last = lowest[1] and tonumber(redis.call('ZRANGE', key, -1, -1, 'WITHSCORES')[2]) or 0
-- Most limits have only holders, and skip everything that concerns the other bands.
local crowded = last >= WAITS

-- This member keeps the key from vanishing half-way, which would fail while its slot migrates.
redis.call('ZREM', key, '')
redis.call('ZADD', key, '+inf', '')
redis.call('ZREMRANGEBYSCORE', key, 0, now)
if crowded then
  redis.call('ZREMRANGEBYSCORE', key, REVOKED, REVOKED + now)
  for _, member in ipairs(redis.call('ZRANGEBYSCORE', key, WAITS, WAITS + now)) do
    redis.call('ZREM', key, member, 'q' .. string.sub(member, 2))
  end
end

local function tell(claim)
  notices = notices or {}
  notices[#notices + 1] = {ARGV[4] .. '/' .. string.sub(claim, 17, 32), string.sub(claim, 1, 16) .. key}
end

local answers, gone, asking, members = {}, {}, {}, {}
for i = 1, #ops do
  local op, claim = string.sub(ops, i, i), ARGV[5 + i]
  answers[i] = '-'
  if op == 't' or op == 'w' or op == 'n' then
    asking[#asking + 1] = i
    members[#asking] = 'h' .. claim
  elseif op == 'x' or op == 'y' then
    gone[#gone + 1] = 'h' .. claim
    if op == 'y' and crowded then
      redis.call('ZREM', key, 'w' .. claim, 'q' .. claim)
    end
  elseif op == 'r' then
    local ends = redis.call('ZSCORE', key, 'h' .. claim)
    if ends then
      redis.call('ZADD', key, REVOKED + ends, 'r' .. claim)
      gone[#gone + 1], answers[i] = 'h' .. claim, 'L'
      tell(claim)
    end
  elseif op == 's' then
    max, pinned = tonumber(claim), true
    redis.call('ZADD', key, -1 - max, 'max')
    redis.call('PERSIST', key)
  elseif op == 'c' and pinned then
    max, pinned = tonumber(ARGV[1]), false
    redis.call('ZREM', key, 'max')
    -- The key gets an expiry again, and others' leases may be longer than this caller's.
    for _, band in ipairs {0, WAITS, REVOKED} do
      local latest = redis.call('ZRANGE', key, band + WAITS - 1, band, 'BYSCORE', 'REV', 'LIMIT', 0, 1, 'WITHSCORES')[2]
      outlive(latest and math.max(latest - band - now, lease) or lease)
    end
  end
end
if #gone > 0 then
  redis.call('ZREM', key, unpack(gone))
end

local held = redis.call('ZCOUNT', key, 0, WAITS - 1)
local queued = crowded and redis.call('ZCOUNT', key, QUEUE, '(+inf') or 0
local holding = #members > 0 and redis.call('ZMSCORE', key, unpack(members)) or {}
local grants, handed = {}, {}

-- Grants the permit if the claim has it, or may have it.
local function decide(n)
  local i = asking[n]
  local claim = ARGV[5 + i]
  if not (holding[n] or handed[claim]) then
    if crowded and redis.call('ZSCORE', key, 'r' .. claim) then
      answers[i] = 'L'
      return true
    elseif held >= max then
      return false
    end
    held = held + 1
  end
  grants[#grants + 1] = expiry
  grants[#grants + 1] = members[n]
  answers[i] = 'H'
  return true
end

-- A holder whose permit Redis has lost is working already, so it goes before the queue.
for n, i in ipairs(asking) do
  if string.byte(ops, i) == string.byte('n') and not decide(n) then
    answers[i] = 'L'
  end
end

local function first_waiter()
  return string.sub(redis.call('ZRANGEBYSCORE', key, QUEUE, '(+inf', 'LIMIT', 0, 1)[1], 2)
end

-- An operator may not know the limit in the code, and so hands out nothing by it. The first waiter does know.
local knows_limit = string.find(ops, '[twnxys]')
if queued > 0 and not knows_limit and string.find(ops, '[rc]') then
  tell(first_waiter())
end
while queued > 0 and held < max and knows_limit do
  local claim = first_waiter()
  local ends = redis.call('ZSCORE', key, 'w' .. claim) or WAITS
  redis.call('ZADD', key, ends - WAITS, 'h' .. claim)
  redis.call('ZREM', key, 'w' .. claim, 'q' .. claim)
  held, queued, handed[claim] = held + 1, queued - 1, true
  tell(claim)
end

for n, i in ipairs(asking) do
  if answers[i] == '-' and not decide(n) then
    local claim = ARGV[5 + i]
    if string.sub(ops, i, i) == 't' then
      answers[i] = 'F'
    elseif redis.call('ZSCORE', key, 'q' .. claim) then
      answers[i] = 'Q'
    elseif queued < tonumber(ARGV[3]) then
      last, queued, answers[i] = math.max(last, QUEUE) + 1, queued + 1, 'Q'
      redis.call('ZADD', key, last, 'q' .. claim)
    else
      answers[i] = 'B'
    end
    if answers[i] == 'Q' then
      redis.call('ZADD', key, WAITS + now + lease, 'w' .. claim)
    end
  end
end

if #grants > 0 then
  redis.call('ZADD', key, unpack(grants))
end
reply = {table.concat(answers), -1, max, held, queued, {}, pinned and 1 or 0}
if queued > 0 or ops == 'l' then
  local holders = redis.call('ZRANGEBYSCORE', key, 0, WAITS - 1, 'WITHSCORES', 'LIMIT', 0, ops == 'l' and -1 or 1)
  reply[2] = holders[2] and holders[2] - now or -1
  for i = 1, ops == 'l' and #holders or 0, 2 do
    reply[6][i], reply[6][i + 1] = holders[i], holders[i + 1] - now
  end
end
if not pinned then
  outlive(lease)
end
redis.call('ZREM', key, '')
