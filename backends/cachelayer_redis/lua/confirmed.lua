-- ARGV: position, the longest trust that a process missing from a young register could have.
local time = now()
return time > register_born(time) + ARGV[2] and slowest_position(time) >= tonumber(ARGV[1])
