-- ARGV: key, new value, milliseconds, and the value that it must hold, unless it must be missing.
local key = prefix .. ARGV[1]
return call('MGET', key)[1] == (ARGV[4] or false) and call('SET', key, ARGV[2], 'PX', ARGV[3])
