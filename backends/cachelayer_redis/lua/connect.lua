-- Runs on each new connection. The namespace's token names the server that made it.
local token = call('MGET', prefix .. 't:*')[1]
local expected = identity()
if ARGV[1] == 'clear' or not token or string.sub(token, -#expected) ~= expected then start_log() end
