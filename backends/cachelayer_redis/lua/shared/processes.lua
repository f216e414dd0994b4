local processes = prefix .. 'processes'

-- When the register was begun. Processes that an earlier one knew may be missing from it.
local function register_born(time)
  local born = redis.pcall('HGET', processes, 'born')
  if type(born) == 'string' and tonumber(born) then return tonumber(born) end
  call('DEL', processes)
  call('HSET', processes, 'born', digits(time))
  call('PEXPIRE', processes, 2 * DAY)
  return time
end

-- Drops the processes whose trust has run out, and returns the lowest position among the rest.
local function slowest_position(time)
  local fields, slowest = call('HGETALL', processes), math.huge
  for i = 1, #fields, 2 do
    local applied, trusted_until = string.match(fields[i + 1], '^(%d+) (%d+)$')
    if applied and tonumber(trusted_until) >= time then
      slowest = math.min(slowest, tonumber(applied))
    elseif fields[i] ~= 'born' then
      call('HDEL', processes, fields[i])
    end
  end
  return slowest
end
