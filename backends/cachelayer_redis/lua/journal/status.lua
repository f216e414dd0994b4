-- Returns {backlog, dead letters, now, oldest id, newest id}.
local oldest = call('XRANGE', entries, '-', '+', 'COUNT', 1)[1] or {'0-0'}
local newest = call('XREVRANGE', entries, '+', '-', 'COUNT', 1)[1] or {'0-0'}
return {call('XLEN', entries), call('HLEN', dead), now(), oldest[1], newest[1]}
