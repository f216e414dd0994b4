-- Returns {position, 1 if the write is sound, 1 if the server is full}. An empty payload stores nothing.
local variant, key, names, since, ms, payload, channel, fence = unpack(ARGV)
local position, list = latest_position(), words(names)
if logged_after(fence, 0) then return {position, 0, 0} end
local room, keys = has_room(), token_keys(list)
local sound = is_sound(list, keys, since, position)
position = invalidate(key, channel, '0')
if room and sound and payload ~= '' then store(variant, key, names, keys, position, ms, payload) end
return {position, sound and 1 or 0, room and 0 or 1}
