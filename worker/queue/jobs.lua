-- Every change to a job's own keys, each atomic. keys.py defines those keys. Times are in ms.

local RECORD_BYTES = 4096 -- of Redis's memory, for a job's records apart from its pixels
local END = '99-0' -- the id of a stream's last entry, which comes after any hop
local GRACE = 1 / 20 -- the share of its keeping time for which a result cannot be evicted

local call, clock = redis.call, redis.call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000
local function field(id, ...) return unpack(call('HMGET', JOB .. id, ...)) end

local function keep_alive(...)
  for _, name in ipairs({...}) do call('EXPIRE', name, SHARED_SECONDS) end
end

local function own_keys(id)
  return {JOB .. id, FRAMES .. id, UPLOAD .. id, field(id, 'retry') or nil}
end

local function count(name)
  call('HINCRBYFLOAT', METERS, name, 1)
  keep_alive(METERS)
end

-- Hold `bytes` of the budget for `ms`, in place of whatever the job held before.
local function charge(id, bytes, ms)
  call('HINCRBY', COSTS, 'total', bytes - (call('HGET', COSTS, id) or 0))
  if ms then
    call('HSET', COSTS, id, bytes)
    call('ZADD', HELD, now + ms, id)
  else
    call('HDEL', COSTS, id)
    call('ZREM', HELD, id)
    call('ZREM', EVICTABLE, id)
  end
  keep_alive(COSTS, HELD)
end

-- The first end stands, so every reader sees the same one.
local function finish(id, outcome, about)
  call('ZREM', OPEN, id)
  local ended, keep, size, model, retry = field(id, 'outcome', 'keep', 'size', 'model', 'retry')
  if ended or not keep then return end
  if call('XLEN', FRAMES .. id) == 0 then -- there is nothing to replay
    call('UNLINK', UPLOAD .. id)
    size = RECORD_BYTES + #field(id, 'spec')
  end
  -- These errors ask for another try, which must not be answered with them again.
  if retry and outcome ~= 'done' and about.status ~= 500 then
    call('UNLINK', retry)
    call('HDEL', JOB .. id, 'retry')
  end
  call('HSET', JOB .. id, 'outcome', outcome)
  call('XADD', FRAMES .. id, END, 'about', cjson.encode(about), 'values', '')
  call('UNLINK', INPUT .. id)
  for _, name in ipairs(own_keys(id)) do call('PEXPIRE', name, keep) end
  charge(id, size, keep)
  call('ZADD', EVICTABLE, now + GRACE * keep, id)
  keep_alive(EVICTABLE)
  count('jobs/' .. model .. '/' .. outcome)
end

local function time_out(id)
  local seconds = (field(id, 'limit') or 0) / 1000
  local detail = 'the job missed its ' .. seconds .. ' s deadline: ask for less work, or try later'
  finish(id, 'timeout', {status = 504, detail = detail})
end

local function sweep()
  for _, id in ipairs(call('ZRANGEBYSCORE', OPEN, 0, now)) do time_out(id) end
  for _, id in ipairs(call('ZRANGEBYSCORE', HELD, 0, now)) do charge(id, 0) end
end

local function drop(id)
  call('UNLINK', unpack(own_keys(id)))
  charge(id, 0)
end

-- Free `bytes` by dropping the results that have gone unread for longest. If that cannot be done
-- yet, drop nothing and return how long to wait.
local function evict(bytes)
  local ids = {}
  while bytes > 0 do
    local id, from = unpack(call('ZRANGE', EVICTABLE, #ids, #ids, 'WITHSCORES'))
    if not id then return 1000 end -- unfinished jobs hold the rest, and may end at any moment
    ids[#ids + 1], bytes = id, bytes - (call('HGET', COSTS, id) or 0)
    if bytes <= 0 and tonumber(from) > now then return from - now end
  end
  for _, id in ipairs(ids) do drop(id) end
end

local ops = {}

-- For the API. A verdict is its name, then the id of the job that answers or the seconds to wait.

-- The verdict on a request whose Idempotency-Key has a job already.
function ops.retried(retry, fingerprint)
  sweep()
  local earlier = call('GET', retry)
  local known = earlier and field(earlier, 'fingerprint')
  return known and {known == fingerprint and 'again' or 'reused', earlier}
end

-- The verdict on a new job, for which this makes room if it can.
function ops.consider(id, terms)
  local t = cjson.decode(terms)
  local repeated = t.retry and ops.retried(t.retry, t.fingerprint)
  if repeated then return repeated end
  sweep()
  local cost = RECORD_BYTES + #t.spec + t.upload_bytes + t.pixel_bytes
  if cost > t.max_bytes then return {'huge', ''} end
  if call('ZCARD', OPEN) >= t.max_jobs then return {'queue', ''} end
  local wait = evict((call('HGET', COSTS, 'total') or 0) + cost - t.max_bytes)
  return wait and {'memory', tostring(math.ceil(wait / 1000))} or {'new', id}
end

-- The same transaction has just set the job's input and upload.
function ops.admit(id, terms)
  local verdict, t = ops.consider(id, terms), cjson.decode(terms)
  if verdict[1] ~= 'new' then
    call('UNLINK', INPUT .. id, UPLOAD .. id)
    return verdict
  end
  local limit, keep = t.deadline_seconds * 1000, t.keep_seconds * 1000
  local size = RECORD_BYTES + #t.spec + t.upload_bytes
  call('HSET', JOB .. id, 'spec', t.spec, 'size', size, 'began', now, 'limit', limit,
    'keep', keep, 'model', t.model)
  call('PEXPIRE', JOB .. id, limit + keep)
  call('PEXPIRE', INPUT .. id, limit) -- so that it goes at the deadline, and not before
  if t.retry then
    call('SET', t.retry, id, 'PX', limit + keep)
    call('HSET', JOB .. id, 'retry', t.retry, 'fingerprint', t.fingerprint)
  end
  call('ZADD', OPEN, now + limit, id)
  charge(id, size + t.pixel_bytes, limit + keep)
  keep_alive(OPEN)
  return verdict
end

-- Where the job stands. It also ends a job that nothing else would: RQ drops some without a word.
function ops.look(id, rq_record)
  local began, limit, keep, ended = field(id, 'began', 'limit', 'keep', 'outcome')
  if not began then return false end
  if ended then
    call('ZADD', EVICTABLE, 'XX', now + GRACE * keep, id) -- someone still wants it
  elseif now >= began + limit then
    time_out(id)
  elseif call('EXISTS', rq_record) == 0 then
    ops.fail(id, 500, 'the job was lost, or its worker died on every try: see the log')
  end
  local outcome, spec, taken = field(id, 'outcome', 'spec', 'waited')
  local ending = call('XRANGE', FRAMES .. id, END, END)[1]
  local made = call('XLEN', FRAMES .. id) - (ending and 1 or 0)
  return {outcome or (taken and 'running' or 'queued'), made, spec, ending and ending[2][2] or false}
end

-- Returns whether there is such a job.
function ops.cancel(id)
  local spec, ended = field(id, 'spec', 'outcome')
  if not spec then return 0 end
  if ended and ended ~= 'cancelled' then
    drop(id)
  elseif not ended then
    call('XTRIM', FRAMES .. id, 'MAXLEN', 0)
    call('HSET', JOB .. id, 'keep', CANCELLED_SECONDS * 1000)
    finish(id, 'cancelled', {status = 409, detail = 'the job was cancelled: send it again'})
  end
  return 1
end

-- Returns whether a worker may have yet to take it.
function ops.release(id, outcome)
  local waiting = field(id, 'outcome') ~= 'done'
  finish(id, outcome, {status = 409, detail = "the job's caller has gone"})
  drop(id)
  return waiting
end

function ops.load()
  sweep()
  return {call('ZCARD', OPEN), tonumber(call('HGET', COSTS, 'total') or 0)}
end

-- For workers.

-- The job's age, its strikes and whether it was begun before, or nothing if it has ended.
function ops.start(id)
  local began = field(id, 'began')
  if not began or call('EXISTS', INPUT .. id) == 0 then return false end
  local strikes = 0
  for _, name in ipairs(call('HKEYS', JOB .. id)) do
    if name:find('^strike:') then strikes = strikes + 1 end
  end
  local again = 1 - call('HSETNX', JOB .. id, 'waited', now - began)
  if again == 1 then count('retries') end
  return {call('GET', INPUT .. id), tostring(now - began), strikes, again}
end

function ops.strike(id, worker)
  if field(id, 'began') then call('HSET', JOB .. id, 'strike:' .. worker, 1) end
end

function ops.acquit(id, worker) call('HDEL', JOB .. id, 'strike:' .. worker) end

function ops.fail(id, status, detail)
  finish(id, 'failed', {status = tonumber(status), detail = detail})
  return 'new'
end

local function add_frame(id, hop, about, values, last)
  if call('EXISTS', INPUT .. id) == 0 then return 'unwanted' end
  local ahead = hop - call('XLEN', FRAMES .. id)
  if ahead > 1 then -- Redis has restarted from an older state
    ops.fail(id, 503, 'Redis has lost frames of the job: send it again')
    return 'unwanted'
  end
  if ahead == 1 then
    call('XADD', FRAMES .. id, hop .. '-0', 'about', about, 'values', values)
    call('PEXPIRE', FRAMES .. id, call('PTTL', JOB .. id))
    call('HINCRBY', JOB .. id, 'size', #values)
  end
  if last then
    local began, waited = field(id, 'began', 'waited')
    local hops = call('XLEN', FRAMES .. id)
    finish(id, 'done', {hops = hops, queue_ms = tonumber(waited or 0), total_ms = now - began})
  end
  return ahead == 1 and 'new' or 'old'
end

-- A batch's results, five arguments each: frame, last or fail, the job, and what that takes.
local function publish()
  local receipts = {}
  for at = 2, #ARGV, 5 do
    local kind, id, number, text, values = unpack(ARGV, at, at + 4)
    receipts[#receipts + 1] = kind == 'fail' and ops.fail(id, number, text)
      or add_frame(id, number, text, values, kind == 'last')
  end
  return receipts
end

if ARGV[1] == 'publish' then return publish() end -- it can have too many arguments to unpack
return ops[ARGV[1]](unpack(ARGV, 2))
