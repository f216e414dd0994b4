-- ARGV: names, channel, confirm.
return invalidate(ARGV[1], ARGV[2], ARGV[3])
