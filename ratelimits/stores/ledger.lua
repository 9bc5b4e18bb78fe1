-- The twin of core/ledger.py, where the arithmetic is explained: change both together.
-- KEYS are budgets. ARGV[1] packs the time (0 for the server's clock) and then one order for each key.
-- The reply packs the time and then the verdicts.

local pack, unpack, sub, floor, ceil, min, max =
  struct.pack, struct.unpack, string.sub, math.floor, math.ceil, math.min, math.max
local call = redis.call

local CHARGE, PEEK, GIVE_BACK, RENEW, CLEAR = 0, 1, 2, 4, 5
local SLIDING, FIXED, CALENDAR, BUCKET, AT_ONCE = 1, 2, 3, 4, 5
local DAY, LEASE, NEVER, SHORT_WAIT, EXACT_CHARGES, GROUPS, MOST_USED = 86400000, 60000, -1, 1000, 5000, 2500, 2 ^ 47

-- A ledger longer than SHORT bytes is read by the page and written in place, so its length costs nothing.
local HEAD, HEAD_SIZE, SHORT, PAGE = '<dddddHHHBB', 48, 256, 32

local now, position = unpack('<d', ARGV[1])
if now == 0 then
  local clock = call('TIME')
  now = clock[1] * 1000 + floor(clock[2] / 1000)
end

local function calendar_end(period)
  if period <= 7 * DAY then return now - (now + 3 * DAY) % period + period end
  -- Days are counted in 400-year eras of years that begin on 1 March, so a leap day comes last.
  local today = floor(now / DAY)
  local day = (today + 719468) % 146097
  local year = floor((day - floor(day / 1460) + floor(day / 36524) - floor(day / 146096)) / 365)
  day = day - (365 * year + floor(year / 4) - floor(year / 100))
  local leap = (year + 1) % 4 == 0 and ((year + 1) % 100 ~= 0 or year == 399)
  local next_month = floor((153 * (floor((5 * day + 2) / 153) + 1) + 2) / 5)
  return (today - day + min(next_month, leap and 366 or 365)) * DAY
end

local WIDTHS = {'I1', 'I2', 'I3', 'I4', 'I5', 'I6'}

local function entry(b, index)
  local size, data, offset = b.gap_width + b.amount_width, b.tape, index
  if not data then
    offset = index % PAGE
    if b.page_start ~= index - offset then
      b.page_start = index - offset
      local from = HEAD_SIZE + b.page_start * size
      b.page = call('GETRANGE', b.key, from, from + PAGE * size - 1)
    end
    data = b.page
  end
  local gap, amount = unpack('>' .. WIDTHS[b.gap_width] .. WIDTHS[b.amount_width], data, offset * size + 1)
  return gap, amount
end

local function repack(b, gap_width, amount_width, layout)
  local size, count, live = b.gap_width + b.amount_width, b.stop - b.first
  if gap_width + amount_width > size then
    live = {}
    for i = 1, count do live[i] = pack(layout, entry(b, b.first + i - 1)) end
    live = table.concat(live)
  elseif b.tape then
    live = sub(b.tape, b.first * size + 1, b.stop * size)
  else
    live = call('GETRANGE', b.key, HEAD_SIZE + b.first * size, HEAD_SIZE + b.stop * size - 1)
  end
  b.room = count + 1 + floor(count / 64)
  b.tape = live .. string.rep('\0', (b.room - count) * (gap_width + amount_width))
  b.first, b.stop, b.gap_width, b.amount_width = 0, count, gap_width, amount_width
end

local function put(b, index, gap, amount)
  local gap_width, amount_width = b.gap_width, b.amount_width
  while gap >= 256 ^ gap_width do gap_width = gap_width + 1 end
  while amount >= 256 ^ amount_width do amount_width = amount_width + 1 end
  local size, layout = gap_width + amount_width, '>' .. WIDTHS[gap_width] .. WIDTHS[amount_width]
  if size ~= b.gap_width + b.amount_width or index >= b.room then
    index = index - b.first
    repack(b, gap_width, amount_width, layout)
  end
  if b.tape then
    b.tape = sub(b.tape, 1, index * size) .. pack(layout, gap, amount) .. sub(b.tape, index * size + size + 1)
  else
    call('SETRANGE', b.key, HEAD_SIZE + index * size, pack(layout, gap, amount))
    b.page_start = false
  end
end

local function fill(b, level)
  b.level = max(0, min(level, b.capacity * b.period))
  b.used = min(ceil(b.level / b.period), b.capacity)
  b.newest = b.at + ceil(b.level / b.amount)
end

-- A key of another type, or a string that is not ours, reads as empty and is overwritten.
local function open(b)
  local data = b.action ~= CLEAR and redis.pcall('GETRANGE', b.key, '0', '255')
  if type(data) ~= 'string' then data = '' end
  if b.window == BUCKET then
    local level, at, newest = 0, now, now
    if #data == 40 then level, at, newest, b.unsettled, b.unsettled_until = unpack('<ddddd', data) end
    if not (newest > now and at < now + DAY) then level, at = 0, now end
    b.at = max(at, now)
    fill(b, min(level, b.capacity * b.period) - (b.at - at) * b.amount)
  elseif #data > HEAD_SIZE then
    local used, oldest, newest, unsettled, unsettled_until, first, stop, room, gap_width, amount_width = unpack(HEAD, data)
    local length = HEAD_SIZE + room * (gap_width + amount_width)
    if newest > now and first < stop and stop <= room and WIDTHS[gap_width] and WIDTHS[amount_width]
        and #data == min(length, SHORT) then
      b.used, b.oldest, b.newest, b.unsettled, b.unsettled_until = used, oldest, newest, unsettled, unsettled_until
      b.first, b.stop, b.room, b.gap_width, b.amount_width = first, stop, room, gap_width, amount_width
      b.tape, b.was_newest = length <= SHORT and sub(data, HEAD_SIZE + 1), newest
      while b.oldest <= now do
        local _, amount = entry(b, b.first)
        b.used, b.first = b.used - amount, b.first + 1
        b.oldest = b.oldest + entry(b, b.first)
      end
    end
  end
  b.unsettled = now < b.unsettled_until and min(b.unsettled, b.used) or 0
end

-- A key outlives its last charge by a second, so its expiry needs moving only once a second.
local function save(b)
  local life = b.newest - now + 1000
  if b.used == 0 then
    call('DEL', b.key)
  elseif b.window == BUCKET then
    call('SET', b.key, pack('<ddddd', b.level, b.at, b.newest, b.unsettled, b.unsettled_until), 'PX', life)
  else
    local head = pack(HEAD, b.used, b.oldest, b.newest, b.unsettled, b.unsettled_until,
      b.first, b.stop, b.room, b.gap_width, b.amount_width)
    if b.tape then
      call('SET', b.key, head .. b.tape, 'PX', life)
    else
      call('SETRANGE', b.key, '0', head)
      if floor(b.newest / 1000) ~= floor(b.was_newest / 1000) then call('PEXPIRE', b.key, life) end
    end
  end
end

local function fits_at(b)
  local allowed = b.capacity - b.cost
  if b.window == BUCKET then return b.at + max(ceil((b.level - allowed * b.period) / b.amount), 1) end
  if b.used - allowed <= allowed then
    local index, expiry = b.first, b.oldest
    local gap, amount = entry(b, index)
    local left = b.used - amount
    while left > allowed do
      index = index + 1
      gap, amount = entry(b, index)
      expiry, left = expiry + gap, left - amount
    end
    return expiry
  end
  local index, expiry, amount = b.stop - 1, b.newest
  local gap, kept = entry(b, index)
  while kept <= allowed do
    index, expiry = index - 1, expiry - gap
    gap, amount = entry(b, index)
    kept = kept + amount
  end
  return expiry
end

local function add(b)
  local period, window = b.period, b.window
  local expiry = now + period
  if window == BUCKET then
    fill(b, b.level + b.cost * period)
    return b.newest
  elseif window == SLIDING then
    expiry = ceil(floor(now * 6 / period) * period / 6) + period
  elseif window == CALENDAR then
    expiry = calendar_end(period)
  elseif window == FIXED and b.used > 0 then
    expiry = b.newest
  elseif b.stop - b.first >= EXACT_CHARGES then
    expiry = expiry + -expiry % ceil(period / GROUPS)
  end
  if b.used > 0 and expiry <= b.newest then
    local gap, amount = entry(b, b.stop - 1)
    put(b, b.stop - 1, gap, amount + b.cost)
  else
    if b.used == 0 then b.oldest, b.newest = expiry, expiry end
    put(b, b.stop, expiry - b.newest, b.cost)
    b.stop, b.newest = b.stop + 1, expiry
  end
  b.used = b.used + b.cost
  return b.newest
end

local function remove(b)
  if b.window == BUCKET then
    return fill(b, b.level - min(b.cost * b.period, max(b.receipt - b.at, 0) * b.amount))
  end
  local index, expiry = b.stop - 1, b.newest
  while index > b.first and expiry > b.receipt do
    index, expiry = index - 1, expiry - entry(b, index)
  end
  if b.used == 0 or expiry ~= b.receipt then return end
  local gap, amount = entry(b, index)
  put(b, index, gap, max(amount - b.cost, 0))
  b.used = b.used - min(amount, b.cost)
  while b.stop > b.first do
    gap, amount = entry(b, b.stop - 1)
    if amount > 0 then break end
    b.stop, b.newest = b.stop - 1, b.newest - gap
  end
  while b.used > 0 and select(2, entry(b, b.first)) == 0 do
    b.first = b.first + 1
    b.oldest = b.oldest + entry(b, b.first)
  end
end

local function verdict(b, refused, receipt)
  local wait, whole_at = 0, b.newest
  if b.cost > b.capacity then
    wait = NEVER
  elseif b.cost > 0 and b.used + b.cost > b.capacity then
    wait = b.window == AT_ONCE and SHORT_WAIT or fits_at(b) - now
    if b.used - b.unsettled + b.cost <= b.capacity then wait = min(wait, SHORT_WAIT) end
  end
  if b.used == 0 then whole_at = now elseif b.window == AT_ONCE then whole_at = now + SHORT_WAIT end
  return pack('<i8i8i8i8i8', refused and 1 or 0, max(b.capacity - b.used, 0), wait, whole_at, receipt)
end

local reply = pack('<i8', now)

local function decide(books, from, to)
  local admitted, refusing = true, {}
  for i = from, to do
    local b = books[i]
    if b.cost > 0 and b.used + b.cost > b.capacity then
      admitted = admitted and b.shadow
      refusing[b.policy] = refusing[b.policy] ~= false and b.cost <= b.capacity
    end
  end
  for i = from, to do
    local b, receipt, charged = books[i], 0, admitted
    local refused, can_fit = b.cost > 0 and b.used + b.cost > b.capacity, refusing[b.policy]
    local own = can_fit ~= nil
    if own then charged = b.count_refused and can_fit and b.window ~= AT_ONCE and b.used < MOST_USED end
    if charged and b.cost > 0 and b.action == CHARGE then
      receipt = add(b)
      if b.provisional and not own then b.unsettled, b.unsettled_until = b.unsettled + b.cost, now + LEASE end
      save(b)
    end
    reply = reply .. verdict(b, refused, own and 0 or receipt)
  end
  return admitted
end

local function settle(b)
  if b.action == GIVE_BACK or b.action == RENEW then remove(b) end
  if b.provisional then b.unsettled = max(b.unsettled - b.cost, 0) end
  local receipt = b.action == RENEW and add(b) or 0
  save(b)
  reply = reply .. verdict(b, false, receipt)
end

local books = {}
for i = 1, #KEYS do
  local action, window, amount, capacity, period, cost, receipt, policy, stage, shadow, count_refused, provisional, after =
    unpack('<BBddddddBBBB', ARGV[1], position)
  position = after
  books[i] = {
    key = KEYS[i], action = action, window = window, amount = amount, capacity = capacity, period = period,
    cost = cost, receipt = receipt, policy = policy, stage = stage, shadow = shadow == 1,
    count_refused = count_refused == 1, provisional = provisional == 1,
    used = 0, oldest = now, newest = now, unsettled = 0, unsettled_until = 0,
    first = 0, stop = 0, room = 0, gap_width = 1, amount_width = 1, tape = '',
  }
  open(books[i])
end

local from = 1
for i = 1, #books do
  if books[i].action > PEEK then
    settle(books[i])
  elseif i == #books or books[i + 1].stage ~= books[i].stage then
    if not decide(books, from, i) then break end
    from = i + 1
  end
end
return reply
