-- Adds to, or reads, the log of changes to a preloaded set. preload.lua describes the key.
--
-- ARGV  1 slot, 2 the caller's build
--       to read: 3 the caller's position        to add: 3 change, 4 channel, 5 notice
-- Reply {status, a position, a later position, changes}
--       read: the position after the changes, and the log's head
--       add:  the positions before and after the change

local SAME, REPLACED, LOST, NOT_LOADED = 0, 1, 2, 3
local PAGE_CHANGES, PAGE_BYTES, POSITION = 1000, 524288, 16
local n, c = 'n' .. ARGV[1], 'c' .. ARGV[1] .. ':'
local fields = fetch('HMGET', 's' .. ARGV[1], 'l' .. ARGV[1], n)
local start, head = string.match(fields[3] or '', '^(%d+) (%d+)$')
start, head = start or '0', head or '0'
local status = fields[1] and string.sub(fields[1], 1, 16) == ARGV[2] and SAME or REPLACED

if not ARGV[4] then
  local position, changes, bytes = ARGV[3], {}, 0
  while status == SAME and position ~= head and #changes < PAGE_CHANGES and bytes < PAGE_BYTES do
    local link = redis.call('HGET', key, c .. position)
    if link then
      position, bytes = string.sub(link, 1, POSITION), bytes + #link
      changes[#changes + 1] = string.sub(link, POSITION + 1)
    else
      status = LOST
    end
  end
  reply = {status, position, head, changes}
elseif fields[1] or fields[2] then
  local position = digits(math.max(micros, head + 1))
  redis.call('HSET', key, c .. head, position .. ARGV[3], n, start .. ' ' .. position)
  reply, notices = {status, head, position, {}}, {{ARGV[4], ARGV[5]}}
else
  reply = {NOT_LOADED, '0', '0', {}}
end
