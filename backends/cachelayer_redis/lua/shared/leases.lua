local function is_held_by(lease, owner) return lease and string.sub(lease, 1, #owner + 1) == owner .. ' ' end

-- Only a lease that somebody waits for costs a message.
local function wake_waiters(lease, channel, key)
  if lease and string.find(lease, ' waited$') then redis.pcall('PUBLISH', channel, 'released ' .. key) end
end
