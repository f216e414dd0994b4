-- Returns id, key, version and record for each entry, a record only once; or nothing if another flushes.
local flusher, first, count, lease_ms = unpack(ARGV)
if (call('GET', lease) or flusher) ~= flusher then return nil end
local unsettled = words(call('GET', taken) or '')
call('DEL', taken)
call('SET', lease, flusher, 'PX', lease_ms)
if unsettled[2] and unsettled[1] ~= flusher then
  for i = 2, #unsettled do call('HSETNX', doubted, unsettled[i], '') end
  call('PEXPIRE', doubted, DAY)
end

local reply, keys, seen, bytes = {}, {flusher}, {}, 0
for _, entry in ipairs(call('XRANGE', entries, first, '+', 'COUNT', count)) do
  local key, record, version = entry[2][2], false, false
  if not seen[key] then
    record, version = latest_record(key)
    seen[key], keys[#keys + 1], bytes = true, key, bytes + #(record or '')
  end
  reply[#reply + 1] = {entry[1], key, version, record}
  if bytes > 8 * 2 ^ 20 then break end
end
if keys[2] then call('SET', taken, table.concat(keys, ' ')) end
return reply
