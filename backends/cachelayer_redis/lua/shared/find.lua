-- Returns {the stored string, its life left} if all its tokens match.
local function find(value_key, key)
  local stored = call('MGET', value_key)[1] -- Unlike GET, it takes a key of another type as missing.
  if not stored then return nil end
  local names, tokens = string.match(stored, '^([^\n]+)\n([^\n]+)\n')
  if not names then return nil end
  names = words(names)
  if names[1] ~= key or names[2] ~= '*' or #names > 60000 then return nil end
  local current = get_all(token_keys(names))
  for i = 1, #current do
    if not current[i] then return nil end
  end
  if table.concat(current, ' ') == tokens then return {stored, call('PTTL', value_key)} end
end
