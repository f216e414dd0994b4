-- Logs and publishes names whose tokens are gone.
local function announce(names, channel, confirm)
  local position = digits(latest_position() + 1)
  local previous
  for _, name in ipairs(words(names)) do
    call('ZADD', log, position, name)
    -- A call, "c...:<digest>", takes the name for any call along, and a plain key that for any key.
    local kind = string.sub(name, 1, 1)
    local any_call = kind == 'c' and 'a' .. string.sub(name, 2, -34) or kind == 'k' and 'ak'
    if any_call and any_call ~= previous then
      previous = any_call
      call('DEL', prefix .. 't:' .. any_call)
      call('ZADD', log, position, any_call)
    end
    if name == '*' then make_token(prefix .. 't:*', position, DAY) end
  end
  call('ZREMRANGEBYRANK', log, 0, -LOG_NAMES - 1)
  -- A user without the channel still invalidates: heartbeats carry it.
  redis.pcall('PUBLISH', channel, 'invalidated ' .. position .. ' ' .. confirm .. ' ' .. names)
  return position
end

-- The cost depends on the number of names alone, not on how many entries they cover.
local function invalidate(names, channel, confirm)
  for _, name in ipairs(words(names)) do call('DEL', prefix .. 't:' .. name, prefix .. 'v::' .. name) end
  return announce(names, channel, confirm)
end
