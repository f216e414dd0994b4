-- Returns {backlog, position}; nothing if the journal is full; or 0 if the write is from an earlier epoch.
-- Without the fence, a write that was delayed on its way could replace a later one.
local key, record, limit, epoch, channel = unpack(ARGV)
if tonumber(call('GET', fence) or 0) > tonumber(epoch) then return 0 end
local backlog = call('XLEN', entries)
if backlog + call('HLEN', dead) >= tonumber(limit) then return nil end
if epoch ~= '0' then call('SET', fence, epoch, 'EX', 3600) end
append(key, record)
return {backlog + 1, channel ~= '' and invalidate(key, channel, '0')}
