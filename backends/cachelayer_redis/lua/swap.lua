-- Returns the position, or nothing if the entry isn't `old`. An empty payload is none, and 0 ms keeps the life.
local _, key, names, _, ms, payload, channel, old = unpack(ARGV)
local value_key = prefix .. 'v::' .. key
local found = find(value_key, key)
if (found and string.match(found[1], '^[^\n]+\n[^\n]+\n(.*)') or '') ~= old then return nil end
if payload == '' then return invalidate(key, channel, '0') end
if not has_room() then return redis.error_reply('OOM the server is full') end

call('DEL', prefix .. 't:' .. key)
local position, keys = announce(key, channel, '0'), token_keys(words(names))
if ms == '0' then
  call('SET', value_key, names .. '\n' .. tokens_for(keys, position, found[2]) .. '\n' .. payload, 'KEEPTTL')
else
  store('', key, names, keys, position, ms, payload)
end
return position
