-- ARGV: the channel, then variant, key, owner and milliseconds for each lease.
for i = 2, #ARGV, 4 do
  local lease_key = prefix .. 'l:' .. ARGV[i] .. ':' .. ARGV[i + 1]
  local lease = call('MGET', lease_key)[1]
  if is_held_by(lease, ARGV[i + 2]) then
    call('PEXPIRE', lease_key, ARGV[i + 3])
    if ARGV[i + 3] == '0' then wake_waiters(lease, ARGV[1], ARGV[i + 1]) end
  end
end
