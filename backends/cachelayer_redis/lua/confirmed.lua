-- ARGV: position; 1 if the caller has waited out the trust; the trust. A young register may lack processes.
local time = now()
local complete = time > register_born(time) + ARGV[3]
return (complete or ARGV[2] == '1') and slowest_position(time) >= tonumber(ARGV[1])
