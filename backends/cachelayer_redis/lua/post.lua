local board, process, notice, ms, most = unpack(ARGV)
local notices, ends, time = prefix .. 'b:' .. board, prefix .. 'e:' .. board, now()
call('HDEL', notices, process)
call('HSET', notices, process, notice)
call('ZADD', ends, digits(time + ms), process)
local surplus = math.max(call('ZCOUNT', ends, 0, digits(time)), call('ZCARD', ends) - most)
for _, old in ipairs(surplus > 0 and call('ZRANGE', ends, 0, surplus - 1) or {}) do
  call('HDEL', notices, old)
  call('ZREM', ends, old)
end
call('PEXPIRE', notices, ms)
call('PEXPIRE', ends, ms)
