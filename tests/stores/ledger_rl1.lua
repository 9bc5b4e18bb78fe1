-- The twin of core/ledger.py, where the arithmetic is explained: change both together.
-- KEYS are budgets. ARGV[1] packs the time (0 for the server's clock) and then one order for each key.
-- The reply packs the time and then the verdicts.
--
-- Redis builds every function, table and captured variable anew for each call, and that is most of a call's cost.
-- So there are few of them, and a budget's state lives in the locals of `carry_out`.

local HEAD_SIZE = 48

local now, position = struct.unpack('<d', ARGV[1])
if now == 0 then
  local clock = redis.call('TIME')
  now = clock[1] * 1000 + math.floor(clock[2] / 1000)
end

-- A tape's `data` holds its entries from `base` on. A long tape has none: it is read by the page and
-- written in place, so that its length costs nothing.
local function entry(tape, index)
  local size, data, at = tape.gap_width + tape.amount_width, tape.data
  if data then
    at = tape.base + index * size
  else
    at = index % 32 * size
    local from = HEAD_SIZE + index * size - at
    if tape.page_from ~= from then
      tape.page_from, tape.page = from, redis.call('GETRANGE', tape.key, from, from + 32 * size - 1)
    end
    data = tape.page
  end
  local gap, amount = struct.unpack(string.char(62, 73, 48 + tape.gap_width, 73, 48 + tape.amount_width), data, at + 1)
  return gap, amount
end

local function put(tape, index, gap, amount)
  local gap_width, amount_width, first, stop = tape.gap_width, tape.amount_width, tape.first, tape.stop
  local old_size = gap_width + amount_width
  while gap >= 256 ^ gap_width do gap_width = gap_width + 1 end
  while amount >= 256 ^ amount_width do amount_width = amount_width + 1 end
  local size, layout = gap_width + amount_width, string.char(62, 73, 48 + gap_width, 73, 48 + amount_width) -- >I2I1
  local packed, data, base = struct.pack(layout, gap, amount), tape.data, tape.base
  if not data and size == old_size and index < tape.room then
    tape.page_from = nil
    return redis.call('SETRANGE', tape.key, HEAD_SIZE + index * size, packed)
  end
  -- Write the tape anew: without expired entries, with wider fields if need be, and with room to grow.
  if size > old_size then
    data, base = {}, -first * size
    for i = first, stop - 1 do data[#data + 1] = struct.pack(layout, entry(tape, i)) end
    data = table.concat(data)
  elseif not data then
    data = redis.call('GET', tape.key)
  end
  local count = math.max(stop, index + 1) - first
  data = string.sub(data, base + first * size + 1, base + index * size) .. packed
    .. (index + 1 < stop and string.sub(data, base + index * size + size + 1, base + stop * size) or '')
    .. (count >= 32 and string.rep('\0', (4 + math.floor(count / 64)) * size) or '')
  tape.data, tape.base, tape.first, tape.stop, tape.room = data, 0, 0, stop - first, #data / size
  tape.gap_width, tape.amount_width = gap_width, amount_width
end

-- Opens budget `i`, calls itself for the rest of the stage, and so knows whether all of it fits before it writes.
-- `refusing` tells for each policy that refuses whether its cost could ever fit.
local function carry_out(i, at, admitted, refusing)
  local CHARGE, PEEK, GIVE_BACK, RENEW, CLEAR = 0, 1, 2, 4, 5
  local SLIDING, FIXED, CALENDAR, BUCKET, AT_ONCE = 1, 2, 3, 4, 5
  local DAY, LEASE, NEVER, SHORT_WAIT, EXACT_CHARGES, GROUPS, MOST_USED = 86400000, 60000, -1, 1000, 5000, 2500, 2 ^ 47
  local HEAD, SHORT, STAGE_OFFSET = '<dddddHHHBB', 256, 50

  local key, orders = KEYS[i], ARGV[1]
  local action, window, amount, capacity, period, cost, receipt, policy, stage, shadow, count_refused, provisional, after =
    struct.unpack('<BBddddddBBBB', orders, at)

  -- Open. A key of another type, or a string that is not ours, reads as empty and is overwritten.
  local data = action ~= CLEAR and redis.pcall('GETRANGE', key, '0', '255')
  local length = data and #data or 0 -- An error is a table with no items.
  local used, oldest, newest, unsettled, unsettled_until, level, tape = 0, now, now, 0, 0, 0
  if window == BUCKET then -- `oldest` is the time of the level.
    if length == 40 then level, oldest, newest, unsettled, unsettled_until = struct.unpack('<ddddd', data) end
    newest = math.min(newest, oldest + math.ceil(capacity * period / amount))
    if not (newest > now and oldest < now + DAY) then level, oldest, newest = 0, now, now end
    level, oldest = math.max(level - math.max(now - oldest, 0) * amount, 0), math.max(oldest, now)
    used = math.min(math.ceil(level / period), capacity)
  else
    local first, stop, room, gap_width, amount_width, size
    if length > HEAD_SIZE then
      used, oldest, newest, unsettled, unsettled_until, first, stop, room, gap_width, amount_width = struct.unpack(HEAD, data)
      size = HEAD_SIZE + room * (gap_width + amount_width)
    end
    if not (size and newest > now and first < stop and stop <= room and gap_width <= 6 and amount_width <= 6
        and gap_width * amount_width > 0 and length == (size < SHORT and size or SHORT)) then
      used, oldest, newest, unsettled, first, stop, room, gap_width, amount_width, data, size = 0, now, now, 0, 0, 0, 0, 1, 1, '', 0
    end
    tape = {
      key = key, data = size <= SHORT and data, base = HEAD_SIZE,
      first = first, stop = stop, room = room, gap_width = gap_width, amount_width = amount_width,
    }
    while used > 0 and oldest <= now do
      used, tape.first = used - select(2, entry(tape, tape.first)), tape.first + 1
      oldest = oldest + entry(tape, tape.first)
    end
  end
  if now >= unsettled_until then unsettled = 0 elseif unsettled > used then unsettled = used end
  local was_newest = newest

  -- Decide, with the rest of the stage.
  local refused = action <= PEEK and cost > 0 and used + cost > capacity
  if refused then
    admitted, refusing = admitted and shadow == 1, refusing or {}
    refusing[policy] = refusing[policy] ~= false and cost <= capacity
  end
  local rest, last = '', i
  if action <= PEEK and string.byte(orders, after + STAGE_OFFSET) == stage then
    rest, last, after, admitted, refusing = carry_out(i + 1, after, admitted, refusing)
  end
  local own, charged = refusing and refusing[policy] ~= nil, admitted
  if own then charged = count_refused == 1 and refusing[policy] and window ~= AT_ONCE and used < MOST_USED end
  charged = action == CHARGE and charged and cost > 0

  -- Remove.
  if (action == GIVE_BACK or action == RENEW) and window == BUCKET then
    level = math.max(level - math.min(cost * period, math.max(receipt - oldest, 0) * amount), 0)
  elseif (action == GIVE_BACK or action == RENEW) and used > 0 then
    local index, expiry = tape.stop - 1, newest
    while index > tape.first and expiry > receipt do index, expiry = index - 1, expiry - entry(tape, index) end
    if expiry == receipt then
      local gap, held = entry(tape, index)
      put(tape, index, gap, math.max(held - cost, 0))
      used = used - math.min(held, cost)
      while tape.stop > tape.first and select(2, entry(tape, tape.stop - 1)) == 0 do
        tape.stop, newest = tape.stop - 1, newest - entry(tape, tape.stop - 1)
      end
      while used > 0 and select(2, entry(tape, tape.first)) == 0 do
        tape.first = tape.first + 1
        oldest = oldest + entry(tape, tape.first)
      end
    end
  end

  -- Add.
  local adds = charged or action == RENEW
  if window == BUCKET then
    if adds and level < capacity * period then
      level, newest = math.min(level + cost * period, capacity * period), math.huge
    end
    used, newest = math.min(math.ceil(level / period), capacity), math.min(oldest + math.ceil(level / amount), newest)
  elseif adds then
    local expiry = now + period
    if window == SLIDING then
      expiry = math.ceil(math.floor(now * 6 / period) * period / 6) + period
    elseif window == CALENDAR and period <= 7 * DAY then
      expiry = expiry - (now + 3 * DAY) % period
    elseif window == CALENDAR then
      -- Days are counted in 400-year eras of years that begin on 1 March, so a leap day comes last.
      local floor, today = math.floor, math.floor(now / DAY)
      local day = (today + 719468) % 146097
      local year = floor((day - floor(day / 1460) + floor(day / 36524) - floor(day / 146096)) / 365)
      day = day - (365 * year + floor(year / 4) - floor(year / 100))
      local leap = (year + 1) % 4 == 0 and ((year + 1) % 100 ~= 0 or year == 399)
      local next_month = floor((153 * (floor((5 * day + 2) / 153) + 1) + 2) / 5)
      expiry = (today - day + math.min(next_month, leap and 366 or 365)) * DAY
    elseif window == FIXED and used > 0 then
      expiry = newest
    elseif tape.stop - tape.first >= EXACT_CHARGES then
      expiry = expiry + -expiry % math.ceil(period / GROUPS)
    end
    if used > 0 and expiry <= newest then
      local gap, held = entry(tape, tape.stop - 1)
      put(tape, tape.stop - 1, gap, held + cost)
    else
      if used == 0 then oldest, newest = expiry, expiry end
      put(tape, tape.stop, expiry - newest, cost)
      tape.stop, newest = tape.stop + 1, expiry
    end
    used = used + cost
  end
  if provisional == 1 and action > PEEK then
    unsettled = math.max(unsettled - cost, 0)
  elseif provisional == 1 and charged and not own then
    unsettled, unsettled_until = unsettled + cost, now + LEASE
  end

  -- Save. A key outlives its last charge by a second, so its expiry needs moving only once a second.
  if charged or action > PEEK then
    local life = newest - now + 1000
    if used == 0 then
      redis.call('DEL', key)
    elseif window == BUCKET then
      redis.call('SET', key, struct.pack('<ddddd', level, oldest, newest, unsettled, unsettled_until), 'PX', life)
    else
      local head = struct.pack(HEAD, used, oldest, newest, unsettled, unsettled_until,
        tape.first, tape.stop, tape.room, tape.gap_width, tape.amount_width)
      if tape.base == 0 then
        redis.call('SET', key, head .. tape.data, 'PX', life)
      else
        redis.call('SETRANGE', key, '0', head)
        if newest - newest % 1000 ~= was_newest - was_newest % 1000 then redis.call('PEXPIRE', key, life) end
      end
    end
  end

  -- Answer. The wait is found by walking from whichever end is nearer.
  local wait, allowed = 0, capacity - cost
  if allowed < 0 then
    wait = NEVER
  elseif cost > 0 and used > allowed then
    if window == AT_ONCE then
      wait = SHORT_WAIT
    elseif window == BUCKET then
      wait = math.min(oldest + math.max(math.ceil((level - allowed * period) / amount), 1), newest) - now
    elseif used - allowed <= allowed then
      local index, left = tape.first, used - select(2, entry(tape, tape.first))
      wait = oldest - now
      while left > allowed do
        local gap, held = entry(tape, index + 1)
        index, wait, left = index + 1, wait + gap, left - held
      end
    else
      local index, gap, kept = tape.stop - 1, entry(tape, tape.stop - 1)
      wait = newest - now
      while kept <= allowed do
        local earlier_gap, held = entry(tape, index - 1)
        index, wait, gap, kept = index - 1, wait - gap, earlier_gap, kept + held
      end
    end
    if used - unsettled <= allowed then wait = math.min(wait, SHORT_WAIT) end
  end
  local whole_at = used == 0 and now or window == AT_ONCE and now + SHORT_WAIT or newest
  local verdict = struct.pack('<i8i8i8i8i8', refused and 1 or 0, used < capacity and capacity - used or 0, wait,
    whole_at, adds and not own and newest or 0)
  return verdict .. rest, last, after, admitted, refusing
end

local reply, done, admitted, verdicts = struct.pack('<i8', now), 0, true
while admitted and done < #KEYS do
  verdicts, done, position, admitted = carry_out(done + 1, position, true)
  reply = reply .. verdicts
end
return reply
