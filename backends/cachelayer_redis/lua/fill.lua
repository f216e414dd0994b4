-- Returns the position, {position} if the server is full, or nothing if the write is void.
-- An empty payload stores nothing.
local variant, key, names, since, ms, payload, channel, owner, pass_ms = unpack(ARGV)
local position, list = latest_position(), words(names)
local room, keys = has_room(), token_keys(list)
local sound, covered = is_sound(list, keys, since, position)
local lease_key = prefix .. 'l:' .. variant .. ':' .. key
local lease = call('MGET', lease_key)[1]

if room and sound and payload ~= '' then
  store(variant, key, names, keys, position, ms, payload)
  call('DEL', lease_key)
elseif room and sound then
  call('SET', lease_key, 'pass', 'PX', pass_ms)
else
  -- The log overflowed during the load. With tokens in place, the next load won't need it.
  if room and not covered then tokens_for(keys, position, 3600000) end
  if lease == 'pass' or is_held_by(lease, owner) then call('DEL', lease_key) else lease = nil end
end
wake_waiters(lease, channel, key)
return sound and (room and position or {position})
