-- One visit to a waiting room. Returns {position, active, queued, departures}. Times are in microseconds.
--
--   queue       sorted set: each waiting visitor, by number
--   polls       sorted set: the same, by their last poll
--   active      sorted set: those admitted or called in, by the end of their place
--   admissions  sorted set: the numbers called in during the last period, by time
--   figures     hash: the last number, the departures, and when those were counted
local queue, polls, active, admissions, figures = unpack(KEYS)
local visitor = ARGV[1]
local hold, time, capacity, most, period, patience, max_queued, work, memory = struct.unpack('<ddddddddd', ARGV[2])
if time == 0 then time = microseconds() end

local function dequeue(...)
  call('ZREM', queue, ...)
  call('ZREM', polls, ...)
end

local function call_in()
  local count = math.min(capacity - call('ZCARD', active), work)
  if count > 0 and most > 0 then
    call('ZREMRANGEBYSCORE', admissions, '-inf', digits(time - period))
    count = math.min(count, most - call('ZCARD', admissions))
  end
  local called = count > 0 and call('ZPOPMIN', queue, count) or {}
  for i = 1, #called, 2 do
    call('ZREM', polls, called[i])
    call('ZADD', active, digits(time + patience), called[i])
    if most > 0 then call('ZADD', admissions, digits(time), called[i + 1]) end
  end
end

local left = call('ZREMRANGEBYSCORE', active, '-inf', digits(time))
if hold == 0 then
  left = left + call('ZREM', active, visitor)
  dequeue(visitor)
end
local counted = call('HMGET', figures, 'departures', 'at')
local departures = (counted[1] or 0) * math.exp(math.min(0, (counted[2] or 0) - time) / memory) + left
call('HSET', figures, 'departures', departures, 'at', digits(time))

if hold > 0 then call('ZADD', polls, 'XX', digits(time), visitor) end
local silent = call('ZRANGEBYSCORE', polls, '-inf', digits(time - patience), 'LIMIT', 0, work)
if #silent > 0 then dequeue(unpack(silent)) end
-- While more of the silent may be left, they could be the ones called in.
local is_swept = #silent < work
if is_swept then call_in() end

if hold > 0 and not call('ZSCORE', queue, visitor) and not call('ZSCORE', active, visitor) then
  call('ZADD', queue, call('HINCRBY', figures, 'numbers', 1), visitor)
  call('ZADD', polls, digits(time), visitor)
  if is_swept then call_in() end
  if call('ZCARD', queue) > max_queued then dequeue(visitor) end
end

local position, place = (call('ZRANK', queue, visitor) or -2) + 1, hold > 0 and call('ZSCORE', active, visitor)
if place then
  call('ZADD', active, digits(math.max(time + hold, place)), visitor)
  position = 0
end
for _, key in ipairs(KEYS) do outlive(key, math.max(hold, patience, period) / 1000) end
return {position, call('ZCARD', active), call('ZCARD', queue), tostring(departures)}
