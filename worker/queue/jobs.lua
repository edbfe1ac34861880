-- Every change to a job, each atomic. store.py lists the keys. Times are in milliseconds.

local OPEN, HELD, COSTS, METERS = 'hopmix:open', 'hopmix:held', 'hopmix:costs', 'hopmix:meters'
local QUEUE, TAKEN, QUEUES = 'rq:queue:hopmix', 'rq:queue:hopmix:intermediate', 'rq:queues'
local STARTED = 'rq:wip:hopmix'
local SHARED, TOMBSTONE, LEASE, ENDED_RECORD = 3 * 86400 * 1000, 60 * 1000, 6 * 1000, 10 * 1000
local RECORD_BYTES = 4096
local END = '99-0' -- after any hop

local call, clock = redis.call, redis.call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000
local function key(kind, id) return 'hopmix:' .. kind .. ':' .. id end
local function field(id, ...) return unpack(call('HMGET', key('job', id), ...)) end
local function keep_alive(...) for _, name in ipairs({...}) do call('PEXPIRE', name, SHARED) end end

local function own_keys(id)
  return {key('job', id), key('frames', id), key('upload', id), field(id, 'retry') or nil}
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
  end
  keep_alive(COSTS, HELD)
end

-- The first end stands, so every reader sees the same one.
local function finish(id, outcome, about)
  call('ZREM', OPEN, id)
  local ended, keep, size, model, retry = field(id, 'outcome', 'keep', 'size', 'model', 'retry')
  if ended or not keep then return end
  if call('XLEN', key('frames', id)) == 0 then -- there is nothing to replay
    call('UNLINK', key('upload', id))
    size = RECORD_BYTES + #field(id, 'ticket')
  end
  -- These errors ask for another try, which must not be answered with them again.
  if retry and outcome ~= 'done' and about.status ~= 500 then
    call('UNLINK', retry)
    call('HDEL', key('job', id), 'retry')
  end
  call('HSET', key('job', id), 'outcome', outcome)
  call('XADD', key('frames', id), END, 'about', cjson.encode(about), 'values', '')
  call('UNLINK', key('input', id))
  if outcome ~= 'done' and call('LREM', QUEUE, 1, id) + call('LREM', TAKEN, 1, id) > 0 then
    call('UNLINK', 'rq:job:' .. id)
  end
  for _, name in ipairs(own_keys(id)) do call('PEXPIRE', name, keep) end
  charge(id, size, keep)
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

local function queued() return call('LLEN', QUEUE) + call('LLEN', TAKEN) end

-- RQ's records of a job that a worker runs. The execution's id is the worker's name.
local function execution(id, worker)
  local name = id .. ':' .. worker
  return name, 'rq:execution:' .. name, 'rq:executions:' .. id, 'rq:worker:' .. worker
end

local function lease(id, worker)
  local name, record, of_job, of_worker = execution(id, worker)
  local seconds, ends = now / 1000, math.floor((now + LEASE) / 1000)
  call('HSET', record, 'id', worker, 'job_id', id, 'worker_name', worker, 'last_heartbeat', seconds)
  call('HSETNX', record, 'created_at', seconds)
  call('ZADD', of_job, ends, worker)
  call('ZADD', STARTED, ends, name)
  call('SADD', of_worker .. ':executions', name)
  for _, each in ipairs({record, of_job, of_worker .. ':executions'}) do
    call('PEXPIRE', each, LEASE)
  end
  keep_alive(STARTED)
end

-- With no status, the job was cancelled or has missed its deadline, and RQ keeps no record.
local function end_lease(id, worker, status)
  local name, record, of_job, of_worker = execution(id, worker)
  call('UNLINK', record)
  call('ZREM', of_job, worker)
  call('ZREM', STARTED, name)
  call('SREM', of_worker .. ':executions', name)
  if not status then return call('UNLINK', 'rq:job:' .. id) end
  local registry = 'rq:' .. status .. ':hopmix'
  call('HSET', 'rq:job:' .. id, 'status', status)
  call('ZADD', registry, math.floor((now + ENDED_RECORD) / 1000), id)
  call('PEXPIRE', 'rq:job:' .. id, ENDED_RECORD)
  call('PEXPIRE', registry, ENDED_RECORD)
end

local function show_state(worker)
  local record = 'rq:worker:' .. worker
  local state = call('EXISTS', record .. ':executions') == 1 and 'busy' or 'idle'
  if call('EXISTS', record) == 1 then call('HSET', record, 'state', state) end
end

local ops = {}

-- The verdict on a request whose Idempotency-Key has a job already, and that job.
function ops.retried(retry, fingerprint)
  sweep()
  local earlier = call('GET', retry)
  local known = earlier and field(earlier, 'fingerprint')
  return known and {known == fingerprint and 'again' or 'reused', earlier}
end

-- What `admit` would say, with the id of the job that would answer.
function ops.consider(id, terms, spec)
  local t = cjson.decode(terms)
  local repeated = t.retry and ops.retried(t.retry, t.fingerprint)
  if repeated then return repeated end
  sweep()
  local cost = RECORD_BYTES + #spec + t.kept + t.bytes
  if cost > t.max_bytes then return {'huge', ''} end
  if call('ZCARD', OPEN) >= t.max_jobs then return {'queue', ''} end
  if (call('HGET', COSTS, 'total') or 0) + cost > t.max_bytes then return {'memory', ''} end
  return {'new', id}
end

-- The caller has just set the job's upload and input, unless Redis was out of memory.
function ops.admit(id, terms, spec, ...)
  local verdict, t = ops.consider(id, terms, spec), cjson.decode(terms)
  if call('EXISTS', key('input', id), key('upload', id)) < (t.kept > 0 and 2 or 1) then
    verdict = {'memory', ''}
  end
  if verdict[1] ~= 'new' then
    call('UNLINK', key('input', id), key('upload', id))
    return verdict
  end
  local record, life, size = key('job', id), t.limit + t.keep, RECORD_BYTES + #spec + t.kept
  call('HSET', record, 'ticket', spec, 'size', size, 'began', now, 'limit', t.limit,
    'keep', t.keep, 'model', t.model, 'sender', t.sender)
  call('PEXPIRE', record, life)
  call('PEXPIRE', key('input', id), t.limit) -- so that it goes at the deadline, and not before
  if t.retry then
    call('SET', t.retry, id, 'PX', life)
    call('HSET', record, 'retry', t.retry, 'fingerprint', t.fingerprint)
  end
  call('ZADD', OPEN, now + t.limit, id)
  charge(id, size + t.bytes, life)
  call('HSET', 'rq:job:' .. id, ...)
  call('PEXPIRE', 'rq:job:' .. id, t.limit + TOMBSTONE)
  call(t.urgent and 'LPUSH' or 'RPUSH', QUEUE, id)
  call('SADD', QUEUES, QUEUE)
  keep_alive(OPEN, QUEUE, QUEUES)
  return verdict
end

function ops.strike(id, worker)
  if field(id, 'began') then call('HSET', key('job', id), 'strike:' .. worker, 1) end
end

function ops.acquit(id, worker) call('HDEL', key('job', id), 'strike:' .. worker) end

local function add_frame(id, hop, last, about, values)
  if call('EXISTS', key('input', id)) == 0 then return 'unwanted' end
  local frames = key('frames', id)
  local ahead = hop - call('XLEN', frames)
  if ahead > 1 then -- Redis has restarted from an older state
    ops.fail(id, 503, 'Redis has lost frames of the job: send it again')
    return 'unwanted'
  end
  if ahead == 1 then
    call('XADD', frames, hop .. '-0', 'about', about, 'values', values)
    call('PEXPIRE', frames, call('PTTL', key('job', id)))
    call('HINCRBY', key('job', id), 'size', #values)
  end
  if last then
    local began, waited = field(id, 'began', 'waited')
    local hops = call('XLEN', frames)
    finish(id, 'done', {hops = hops, queue_ms = tonumber(waited or 0), total_ms = now - began})
  end
  return ahead == 1 and 'new' or 'old'
end

function ops.fail(id, status, detail)
  finish(id, 'failed', {status = tonumber(status), detail = detail})
end

-- The next job that is still wanted, now leased to the worker. An idle worker waits by moving a job
-- to TAKEN; if it dies before this, any other finds the job there. If Redis refused that move, the
-- worker reads only the error, so one that has `waited` takes nothing from the queue.
local function take(worker, waited)
  while true do
    local id = call('LPOP', TAKEN) or not waited and call('LPOP', QUEUE)
    if not id then return false end
    local job = 'rq:job:' .. id
    local data, input = call('HGET', job, 'data'), call('GET', key('input', id))
    local began, limit, sender = field(id, 'began', 'limit', 'sender')
    if data and input and began then
      call('HSET', job, 'status', 'started', 'worker_name', worker)
      call('PEXPIRE', job, limit + TOMBSTONE)
      lease(id, worker)
      local strikes = 0
      for _, name in ipairs(call('HKEYS', key('job', id))) do
        if name:find('^strike:') then strikes = strikes + 1 end
      end
      local again = 1 - call('HSETNX', key('job', id), 'waited', now - began)
      if again == 1 then count('retries') end
      return {id, data, input, sender, strikes, tostring(now - began), again}
    end
    end_lease(id, worker, data and not began and 'failed') -- it is not hopmix's, or has ended
  end
end

-- A worker hands in its results, five arguments each, and may take another job.
local function turn(worker, wish)
  local receipts, changed = {}, false
  for at = 4, #ARGV, 5 do
    local id, kind, number, text, values = unpack(ARGV, at, at + 4)
    local receipt, status = 'new', kind ~= 'frame' and kind
    if kind == 'failed' then
      ops.fail(id, number, text)
    else
      receipt = add_frame(id, number, kind == 'finished', text, values)
    end
    if status or receipt == 'unwanted' then
      end_lease(id, worker, receipt ~= 'unwanted' and status)
      changed = true
    end
    receipts[#receipts + 1] = receipt
  end
  local taken = wish ~= 'none' and take(worker, wish == 'waited')
  if changed or taken then show_state(worker) end
  return {receipts, taken, queued()}
end

-- A lease that has ended or run out stays so. Returns the clock that leases go by, in seconds.
function ops.renew(worker, ...)
  for _, id in ipairs({...}) do
    if call('ZSCORE', STARTED, (execution(id, worker))) then lease(id, worker) end
  end
  local held = 'rq:worker:' .. worker .. ':executions'
  for _, name in ipairs(call('SMEMBERS', held)) do -- such as those that it dropped in an outage
    if not call('ZSCORE', STARTED, name) then call('SREM', held, name) end
  end
  show_state(worker)
  return math.floor(now / 1000)
end

-- Where the job stands. It also ends a job that nothing else would: RQ drops some without a word.
function ops.look(id)
  local began, limit, ended = field(id, 'began', 'limit', 'outcome')
  if not began then return false end
  local status = call('HGET', 'rq:job:' .. id, 'status')
  if not ended and now >= began + limit then
    time_out(id)
  elseif not ended and status ~= 'queued' and status ~= 'started' then
    ops.fail(id, 500, 'the job was lost, or its worker died on every try: see the log')
  end
  local outcome, spec = field(id, 'outcome', 'ticket')
  local frames = key('frames', id)
  local ending = call('XRANGE', frames, END, END)[1]
  local made = call('XLEN', frames) - (ending and 1 or 0)
  local state = outcome or (status == 'queued' and made == 0 and 'queued' or 'running')
  return {state, made, spec, ending and ending[2][2] or false}
end

-- A job that has not ended stays for a while without its pixels, so that its readers learn why.
function ops.cancel(id)
  local spec, ended = field(id, 'ticket', 'outcome')
  if not spec then return 0 end
  if ended and ended ~= 'cancelled' then
    drop(id)
  elseif not ended then
    call('XTRIM', key('frames', id), 'MAXLEN', 0)
    call('HSET', key('job', id), 'keep', TOMBSTONE)
    finish(id, 'cancelled', {status = 409, detail = 'the job was cancelled: send it again'})
  end
  return 1
end

function ops.release(id, outcome)
  finish(id, outcome, {status = 409, detail = "the job's caller has gone"})
  drop(id)
end

function ops.load()
  sweep()
  return {queued(), call('ZCARD', OPEN), tonumber(call('HGET', COSTS, 'total') or 0)}
end

if ARGV[1] == 'turn' then return turn(ARGV[2], ARGV[3]) end -- too many to unpack
return ops[ARGV[1]](unpack(ARGV, 2))
