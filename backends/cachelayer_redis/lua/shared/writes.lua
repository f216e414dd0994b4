-- Asked before any write, after which the server would stop checking. It changes nothing.
local function has_room() return type(redis.pcall('SET', log, '', 'NX')) ~= 'table' end

-- Whether no name was invalidated after `since`. A token older than that shows it, and so does the log.
local function is_sound(names, keys, since, position)
  if since == '' or since == position then return true end
  since = tonumber(since)
  if since > tonumber(position) then return false end
  local covered, tokens = log_covers(since, position), get_all(keys)
  for i, name in ipairs(names) do
    local made = tokens[i] and tonumber(string.match(tokens[i], '^%d+'))
    if not (made and made <= since) and (not covered or logged_after(name, since)) then
      return false, covered
    end
  end
  return true
end

-- Makes the missing tokens, and has all of them outlive the entry.
local function tokens_for(keys, position, ms)
  local tokens = get_all(keys)
  for i, key in ipairs(keys) do
    if tokens[i] and string.find(tokens[i], '^%d[%x:]*$') then
      outlive(key, ms)
    else
      tokens[i] = make_token(key, position, ms)
    end
  end
  if ms > DAY then outlive(log, ms) end
  return table.concat(tokens, ' ')
end

local function store(variant, key, names, keys, position, ms, payload)
  local tokens = tokens_for(keys, position, tonumber(ms))
  call('SET', prefix .. 'v:' .. variant .. ':' .. key, names .. '\n' .. tokens .. '\n' .. payload, 'PX', ms)
end
