-- Sets one field of a hash that expires: a node's report, or the question or an answer of a search.
--
-- ARGV  1 field, 2 value, 3 how long the hash lives at least

fetch('HMGET', '')
-- This removes nothing. Once a script has written, Redis lets it go on even when out of memory.
redis.call('HDEL', key, '')
redis.call('HSET', key, ARGV[1], ARGV[2])
outlive(ARGV[3])
return 1
