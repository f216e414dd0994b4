-- KEYS: the lock, "<owner> <token>[ waited]"; and the last token, which never expires.
-- Returns a token, or {the milliseconds left}. A token is at least the time, so that it rises even if the
-- last one has been lost.
local held = call('GET', KEYS[1])
if held then
  if not string.find(held, ' waited$') then redis.pcall('APPEND', KEYS[1], ' waited') end
  return {call('PTTL', KEYS[1])}
end
local token = digits(math.max((call('GET', KEYS[2]) or 0) + 1, microseconds()))
call('SET', KEYS[2], token)
call('SET', KEYS[1], ARGV[1] .. ' ' .. token, 'PX', ARGV[2])
return token
