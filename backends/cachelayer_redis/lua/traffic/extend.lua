local owner, ms, channel, name = unpack(ARGV)
local held = call('GET', KEYS[1])
if not is_held_by(held, owner) then return 0 end
call('PEXPIRE', KEYS[1], ms)
if ms == '0' then wake_waiters(held, channel, name) end
return 1
