-- Runs on each new connection to a primary. ARGV: the prefix of every partition.
-- Clears those of this node whose token another server made: this one may have missed their deletes.
if not string.find(call('INFO', 'replication'), 'role:master') then
  return redis.error_reply('READONLY the node is a replica')
end
local expected = identity()
for _, partition in ipairs(ARGV) do
  local reply = redis.pcall('MGET', partition .. 't:*')
  if reply.err then
    if not string.find(reply.err, 'non local key') then return reply end
  elseif not reply[1] or string.sub(reply[1], -#expected) ~= expected then
    call('DEL', partition .. 't:*', partition .. 'log')
  end
end
