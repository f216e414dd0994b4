-- ARGV: the value for any new token, milliseconds, and the tokens' keys.
local keys = {}
for i = 3, #ARGV do keys[i - 2] = prefix .. ARGV[i] end
return tokens_for(keys, ARGV[1], tonumber(ARGV[2]))
