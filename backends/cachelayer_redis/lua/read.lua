-- For an entry with names that the reader couldn't know. ARGV: variant, key.
return find(prefix .. 'v:' .. ARGV[1] .. ':' .. ARGV[2], ARGV[2])
