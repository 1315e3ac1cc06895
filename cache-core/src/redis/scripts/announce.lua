-- Follows each script that publishes. Such a script sets `reply`, and may set `notices` to a list
-- of {channel, message}.
--
-- Some servers refuse PUBLISH from a script. The reply is then {UNSENT, the script's own reply,
-- the notices}, and the client publishes them.

for i = 1, notices and #notices or 0 do
  if type(redis.pcall('PUBLISH', notices[i][1], notices[i][2])) == 'table' then
    return {{ok = 'UNSENT'}, reply, notices}
  end
end
return reply
