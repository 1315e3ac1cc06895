-- Adds what one node did in one step of time to the fleet's sums, unless it has been added.
--
-- The key is a hash with two fields for each step N, which counts steps since 1970:
--   sN  the sums, as a JSON object of lists of numbers
--   nN  the ids of the nodes that are in the sums, each followed by a space
--
-- ARGV  1 step, 2 the node's id, 3 its figures as in sN, 4 how many steps are kept, 5 how long that is,
--       6 how many names a step may have

local step, node = ARGV[1], ARGV[2] .. ' '
local fields = fetch('HMGET', 's' .. step, 'n' .. step)

if not string.find(fields[2] or '', node, 1, true) then
  local is_json, sums = pcall(cjson.decode, fields[1] or '{}')
  sums = is_json and type(sums) == 'table' and sums or {}
  local room = tonumber(ARGV[6])
  for _ in pairs(sums) do
    room = room - 1
  end
  for name, figures in pairs(cjson.decode(ARGV[3])) do
    local sum = sums[name]
    if type(sum) == 'table' then
      for i, figure in ipairs(figures) do
        sum[i] = (tonumber(sum[i]) or 0) + figure
      end
    elseif room > 0 then
      sums[name], room = figures, room - 1
    end
  end
  redis.call('HSET', key, 's' .. step, cjson.encode(sums), 'n' .. step, (fields[2] or '') .. node)
  for _, field in ipairs(redis.call('HKEYS', key)) do
    if (tonumber(string.sub(field, 2)) or 0) < step - ARGV[4] then
      redis.call('HDEL', key, field)
    end
  end
  outlive(ARGV[5])
end
return 1
