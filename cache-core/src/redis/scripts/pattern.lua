-- Invalidates every tag that matches a pattern, and tells every node.
--
-- The key is that of the tag that everything has. Its field `p` gives each pattern a token, which
-- counts as part of the token of each tag that matches. It is a line for each: "token pattern".
-- If the key is lost, so is the token of everything, and no entry comes back.
--
-- Release 0.1 does not know `p`. So the token of everything moves from `t` to `s`, where it does not
-- look, and its `at` to `sat`. A node of that release then makes a new `t`, which overrules those
-- and `p` on every node. So to a fleet with such a node, this invalidates everything.
--
-- ARGV  1 channel, 2 notice, 3 how long to remember it, 4 the pattern, 5 a nonce

local fields = fetch('HMGET', 't', 'at', 's', 'sat', 'p')
local all, all_at, patterns = fields[3], fields[4], fields[5]
if fields[1] or not all then
  all, all_at, patterns = fields[1], fields[2], false
end
local token = new_token(ARGV[5])
local lines = {token .. ' ' .. ARGV[4]}
for line in string.gmatch(patterns or '', '[^\n]+') do
  if string.sub(line, #token + 2) ~= ARGV[4] then
    lines[#lines + 1] = line
  end
end
-- This removes nothing. Once a script has written, Redis lets it go on even when out of memory.
redis.call('HDEL', key, '')
redis.call('HSET', key, 'at', exact_now(), 's', all or token, 'sat', all_at or '0', 'p', table.concat(lines, '\n'))
redis.call('HDEL', key, 't')
outlive(ARGV[3])
reply, notices = 1, {{ARGV[1], ARGV[2]}}
