-- Follows each script that publishes, which is the body of `main(announce)`.
--
-- Some servers refuse PUBLISH from a script. The reply is then
-- {UNSENT, the script's own reply, [channel, message]..}, and the client publishes them.

local unsent
local reply = main(function(channel, message)
  if type(redis.pcall('PUBLISH', channel, message)) == 'table' then
    unsent = unsent or {}
    unsent[#unsent + 1] = channel
    unsent[#unsent + 1] = message
  end
end)
return unsent and {{ok = 'UNSENT'}, reply, unsent} or reply
