-- A journal's keys are all declared, so that a cluster refuses the script while their slot migrates.
--
--   entries  stream: the key of each write
--   latest   hash: key -> "<id of its latest entry> <record>"
--   dead     hash: key -> "<length of the error> <error><record>"
--   fence    the sending process's epoch, which rises when one of its appends goes unanswered
--   lease    the flusher
--   taken    "<flusher> <key> <key>...": what is being saved
--   doubted  hash: key -> the last record saved, for keys that a replaced flusher may yet overwrite
local _, entries, latest, dead, fence, lease, taken, doubted = unpack(KEYS)

local function append(key, record)
  call('HSET', latest, key, call('XADD', entries, '*', 'k', key) .. ' ' .. record)
end

local function latest_record(key)
  local stored = call('HGET', latest, key)
  if not stored then return false, false end
  local space = string.find(stored, ' ', 1, true)
  return string.sub(stored, space + 1), string.sub(stored, 1, space - 1)
end
