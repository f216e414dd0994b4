-- Returns {position, {each name missed, and its position}}, or just {position} if the log can't tell.
local process, applied, trust_ms = ARGV[1], ARGV[2], tonumber(ARGV[3])
local position, time = latest_position(), now()
local covered = applied == position or applied ~= '' and log_covers(tonumber(applied), position)
register_born(time)
local known = call('HDEL', processes, process) == 1
if trust_ms > 0 then
  if not known then slowest_position(time) end
  -- A process that is just starting has no copies. One that lost the thread may have any.
  local acknowledged = covered and applied or applied == '' and position or '0'
  call('HSET', processes, process, acknowledged .. ' ' .. digits(time + trust_ms))
  outlive(log, DAY)
  outlive(processes, DAY)
  outlive(prefix .. 't:*', DAY)
end
if not covered then return {position} end
return {position, applied == position and {} or call('ZRANGEBYSCORE', log, '(' .. applied, '+inf', 'WITHSCORES')}
