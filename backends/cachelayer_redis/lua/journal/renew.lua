-- A life of 0 deletes the lease.
if call('GET', lease) == ARGV[1] then call('PEXPIRE', lease, ARGV[2]) end
