-- ARGV: a position, and names. Returns 1, 0, or nothing if the log can't tell.
local since = tonumber(ARGV[1])
local position = latest_position()
if ARGV[1] == position then return 0 end
if not log_covers(since, position) then return nil end
for _, name in ipairs(words(ARGV[2])) do
  if logged_after(name, since) then return 1 end
end
return 0
