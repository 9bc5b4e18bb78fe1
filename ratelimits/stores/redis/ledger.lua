-- The twin of core/ledger.py, which explains the arithmetic under the same names: change both together.
-- KEYS are budgets. ARGV has an order for each, and then the time, which is 0 for the server's clock.
-- The reply packs the time and then the verdicts.
--
-- Redis makes each function and table anew for every call, and that is much of a call's cost. So a step that is needed
-- in one place is written there, and a table gets all of its fields at once.

local CHARGE, PEEK, AMEND, RENEW, CLEAR = 0, 1, 2, 3, 4
local SLIDING, FIXED, CALENDAR, BUCKET, AT_ONCE = 1, 2, 3, 4, 5
local DAY_MS = 86400000
local LEASE = 60000
local NEVER = -1
local SHORT_WAIT = 1000
local EXACT_CHARGES = 5000
local ROUNDING_STEPS = 2500
local MOST_USED = 2 ^ 47
local LONGEST_DEBT = 732 * DAY_MS
local OVERDRAWN = -1

-- store.py has the same layouts. Those of stored values never change.
local ORDER = '<BBdddddBddddBBdBB'
local VERDICT = '<BBi8i8i8i8i8i8'
local BUCKET_VALUE, BUCKET_SIZE = '<ddddd', 40
local HEAD, HEAD_SIZE = '<dddddHHHBB', 48
-- A ledger that is longer than the first read is read by the page and written in place, so its length costs nothing.
local FIRST_READ, END_OF_FIRST_READ = 256, '255'
local PAGE_ENTRIES = 32

local now = tonumber(ARGV[#ARGV])
if now == 0 then
  local clock = redis.call('TIME')
  now = clock[1] * 1000 + math.floor(clock[2] / 1000)
end

-- A ledger's entries ------------------------------------------------------------------------------------------------

local function layout(gap_width, amount_width)
  return string.char(62, 73, 48 + gap_width, 73, 48 + amount_width) -- Such as '>I2I1'.
end

-- Returns the gap and the amount. A short ledger's entries are all in `entries`, after `skip` bytes.
local function entry(ledger, index)
  local size = ledger.gap_width + ledger.amount_width
  local bytes, position = ledger.entries, ledger.skip + index * size
  if not bytes then
    position = index % PAGE_ENTRIES * size
    local page_start = HEAD_SIZE + index * size - position
    if ledger.page_start ~= page_start then
      ledger.page_start = page_start
      ledger.page = redis.call('GETRANGE', ledger.key, page_start, page_start + PAGE_ENTRIES * size - 1)
    end
    bytes = ledger.page
  end
  local gap, amount = struct.unpack(layout(ledger.gap_width, ledger.amount_width), bytes, position + 1)
  return gap, amount
end

local function put(ledger, index, gap, amount)
  local gap_width, amount_width = ledger.gap_width, ledger.amount_width
  while gap >= 256 ^ gap_width do gap_width = gap_width + 1 end
  while amount >= 256 ^ amount_width do amount_width = amount_width + 1 end
  local size = gap_width + amount_width
  local is_wider = size > ledger.gap_width + ledger.amount_width
  local packed = struct.pack(layout(gap_width, amount_width), gap, amount)
  if not ledger.entries and not is_wider and index < ledger.room then
    ledger.page_start = nil
    return redis.call('SETRANGE', ledger.key, HEAD_SIZE + index * size, packed)
  end

  -- Repack: drop expired entries, widen the fields if need be, and make room.
  local first, stop = ledger.first, ledger.stop
  local bytes, skip = ledger.entries, ledger.skip
  if is_wider then
    local live = {}
    for i = first, stop - 1 do live[#live + 1] = struct.pack(layout(gap_width, amount_width), entry(ledger, i)) end
    bytes, skip = table.concat(live), -first * size
  end
  bytes = bytes or redis.call('GET', ledger.key)
  local count = math.max(stop, index + 1) - first
  local before = string.sub(bytes, skip + first * size + 1, skip + index * size)
  local after = index + 1 < stop and string.sub(bytes, skip + (index + 1) * size + 1, skip + stop * size) or ''
  local spare = count >= PAGE_ENTRIES and string.rep('\0', (4 + math.floor(count / 64)) * size) or ''
  ledger.entries, ledger.skip, ledger.is_repacked = before .. packed .. after .. spare, 0, true
  ledger.first, ledger.stop, ledger.room = 0, stop - first, #ledger.entries / size
  ledger.gap_width, ledger.amount_width = gap_width, amount_width
end

local function drop_oldest(ledger)
  local _, amount = entry(ledger, ledger.first)
  ledger.used = ledger.used - amount
  ledger.first = ledger.first + 1
  ledger.oldest = ledger.oldest + entry(ledger, ledger.first)
end

local function cut(ledger, expiry)
  local later = {}
  while ledger.used > 0 and ledger.newest >= expiry do
    local gap, amount = entry(ledger, ledger.stop - 1)
    later[#later + 1] = { expiry = ledger.newest, amount = amount }
    ledger.stop = ledger.stop - 1
    ledger.newest = ledger.newest - gap
    ledger.used = ledger.used - amount
  end
  return later
end

local function append(ledger, expiry, cost)
  if ledger.used == 0 then ledger.oldest, ledger.newest = expiry, expiry end
  if ledger.used > 0 and expiry <= ledger.newest then
    local gap, amount = entry(ledger, ledger.stop - 1)
    put(ledger, ledger.stop - 1, gap, amount + cost)
  else
    put(ledger, ledger.stop, expiry - ledger.newest, cost)
    ledger.stop = ledger.stop + 1
    ledger.newest = expiry
  end
  ledger.used = ledger.used + cost
  return ledger.newest
end

local function rounded(ledger, expiry, order)
  if ledger.stop - ledger.first < EXACT_CHARGES then return expiry end
  return expiry + -expiry % math.ceil(order.period / ROUNDING_STEPS)
end

-- A bucket's level --------------------------------------------------------------------------------------------------

local function set_level(bucket, level, order, empty_by)
  bucket.level = math.max(level, 0)
  bucket.used = math.min(math.ceil(bucket.level / order.period), order.capacity)
  bucket.newest = math.min(bucket.at + math.ceil(bucket.level / order.amount), empty_by)
end

local function overfill(bucket, extra, order)
  extra = math.min(extra, (bucket.at + LONGEST_DEBT - bucket.newest) * order.amount)
  local span = math.ceil(extra / order.amount)
  set_level(bucket, bucket.level + extra, order, bucket.newest + span)
  bucket.is_overdrawn = bucket.level > bucket.full_level
  return span
end

-- Either kind -------------------------------------------------------------------------------------------------------

local function add(ledger, order, cost, at)
  local window, period = order.window, order.period
  if window == BUCKET then
    if at > ledger.at then
      local idle = math.max((at - ledger.at - 1) * order.amount - ledger.level, 0)
      overfill(ledger, idle + cost * period, order)
    elseif ledger.level < ledger.full_level then
      set_level(ledger, math.min(ledger.level + cost * period, ledger.full_level), order, ledger.at + LONGEST_DEBT)
    end
    return ledger.newest
  end

  local expiry
  if window == SLIDING then
    expiry = math.ceil(math.floor(at * 6 / period) * period / 6) + period
  elseif window == FIXED and ledger.used > 0 and ledger.newest > at then
    expiry = ledger.newest
  elseif window ~= CALENDAR then
    expiry = rounded(ledger, at + period, order)
  elseif order.anchor ~= 0 then
    expiry = at - (at - order.anchor) % period + period
  elseif period <= 7 * DAY_MS then
    expiry = at - (at + 3 * DAY_MS) % period + period
  else
    -- The next month. Days are counted in 400-year eras of years that begin on 1 March, so a leap day comes last.
    local floor = math.floor
    local today = floor(at / DAY_MS)
    local day_of_era = (today + 719468) % 146097
    local leap_days = floor(day_of_era / 1460) - floor(day_of_era / 36524) + floor(day_of_era / 146096)
    local year = floor((day_of_era - leap_days) / 365)
    local day = day_of_era - (365 * year + floor(year / 4) - floor(year / 100))
    local is_leap = (year + 1) % 4 == 0 and ((year + 1) % 100 ~= 0 or year == 399)
    local next_month = floor((153 * (floor((5 * day + 2) / 153) + 1) + 2) / 5)
    expiry = (today - day + math.min(next_month, is_leap and 366 or 365)) * DAY_MS
  end
  if order.anchor ~= 0 and expiry < ledger.newest and (ledger.newest - expiry) % period ~= 0 then
    cost = cost + ledger.used
    cut(ledger, 0)
  end
  return append(ledger, expiry, cost)
end

local function fits_at(ledger, order, cost)
  local allowed = order.capacity - cost
  if order.window == BUCKET then
    local excess = ledger.level - allowed * order.period
    return math.min(ledger.at + math.max(math.ceil(excess / order.amount), 1), ledger.newest)
  end
  if ledger.used - allowed <= allowed then
    local index, expiry = ledger.first, ledger.oldest
    local left = ledger.used - select(2, entry(ledger, index))
    while left > allowed do
      index = index + 1
      local gap, amount = entry(ledger, index)
      expiry = expiry + gap
      left = left - amount
    end
    return expiry
  end
  local index, expiry = ledger.stop - 1, ledger.newest
  local gap, kept = entry(ledger, index)
  while kept <= allowed do
    index = index - 1
    expiry = expiry - gap
    local earlier_gap, amount = entry(ledger, index)
    gap = earlier_gap
    kept = kept + amount
  end
  return expiry
end

-- The stages, one after another -------------------------------------------------------------------------------------

local reply = struct.pack('<i8', now)
local position = 1
local is_admitted = true

while is_admitted and position <= #KEYS do
  -- 1. Read the stage's orders, and open their keys. A key that holds what is not ours reads as empty.
  local stage, stage_number = {}, nil
  while position <= #KEYS do
    local action, window, amount, capacity, period, anchor, cost, provisional, max_wait, ahead_of,
      receipt, old_cost, was_provisional, number, policy, shadow, count_refused = struct.unpack(ORDER, ARGV[position])
    if stage_number and number ~= stage_number then break end
    local order = {
      action = action, window = window, amount = amount, capacity = capacity, period = period, anchor = anchor,
      cost = cost, provisional = provisional == 1, max_wait = max_wait,
      receipt = receipt, old_cost = old_cost, was_provisional = was_provisional == 1,
      policy = policy, shadow = shadow == 1, count_refused = count_refused == 1, ledger = false,
    }
    local key = KEYS[position]
    local stored = action == CLEAR and '' or redis.pcall('GETRANGE', key, '0', END_OF_FIRST_READ) -- An error has length 0.
    local ledger

    if window == BUCKET then
      local level, at, empty_at, in_progress, lease_end = 0, now, now, 0, 0
      if #stored == BUCKET_SIZE then
        level, at, empty_at, in_progress, lease_end = struct.unpack(BUCKET_VALUE, stored)
      end
      local full_level = capacity * period
      if lease_end ~= OVERDRAWN then empty_at = math.min(empty_at, at + math.ceil(full_level / amount)) end
      if not (empty_at > now and at < now + DAY_MS) then level, at, empty_at = 0, now, now end
      ledger = {
        key = key, used = 0, newest = 0, provisional = in_progress, provisional_until = math.max(lease_end, 0),
        at = math.max(at, now), level = 0, full_level = full_level, is_overdrawn = false,
      }
      set_level(ledger, level - (ledger.at - at) * amount, order, empty_at)
      ledger.is_overdrawn = lease_end == OVERDRAWN and ledger.level > full_level
    else
      local used, oldest, newest, in_progress, lease_end, first, stop, room, gap_width, amount_width, size
      if #stored > HEAD_SIZE then
        used, oldest, newest, in_progress, lease_end, first, stop, room, gap_width, amount_width =
          struct.unpack(HEAD, stored)
        size = HEAD_SIZE + room * (gap_width + amount_width)
      end
      local is_ours = size and #stored == math.min(size, FIRST_READ) and first < stop and stop <= room
        and gap_width <= 6 and amount_width <= 6 and gap_width * amount_width > 0
      if not (is_ours and newest > now) then
        used, oldest, newest, in_progress, lease_end = 0, now, now, 0, 0
        first, stop, room, gap_width, amount_width, stored, size = 0, 0, 0, 1, 1, '', 0
      end
      ledger = {
        key = key, used = used, oldest = oldest, newest = newest, stored_newest = newest,
        provisional = in_progress, provisional_until = lease_end,
        entries = size <= FIRST_READ and stored, skip = HEAD_SIZE, is_repacked = false,
        first = first, stop = stop, room = room, gap_width = gap_width, amount_width = amount_width,
      }
      while ledger.used > 0 and ledger.oldest <= now do drop_oldest(ledger) end
      if ahead_of > 0 and action == PEEK then cut(ledger, ahead_of) end
    end

    ledger.provisional = now < ledger.provisional_until and math.min(ledger.provisional, ledger.used) or 0
    order.ledger = ledger
    stage[#stage + 1] = order
    stage_number = number
    position = position + 1
  end

  -- 2. Find what does not fit, and whether it can wait until it does.
  local start = stage[1].max_wait > 0 and now
  local refusals = nil -- By each policy that refuses, whether that refusal may be counted.
  for i = 1, #stage do
    local order, ledger = stage[i], stage[i].ledger
    local must_fit = order.cost > 0 and (order.action == CHARGE or order.action == PEEK)
    if must_fit and ledger.used + order.cost > order.capacity then
      local can_fit = order.cost <= order.capacity
      order.refused = true
      local finished = order.window == AT_ONCE and 0 or ledger.used - ledger.provisional
      order.busy = finished + order.cost <= order.capacity
      is_admitted = is_admitted and order.shadow
      refusals = refusals or {}
      refusals[order.policy] = refusals[order.policy] ~= false and order.action == CHARGE and can_fit
      if start then
        local longest = order.busy and math.min(order.max_wait, SHORT_WAIT) or order.max_wait
        local fits = can_fit and order.window ~= AT_ONCE and fits_at(ledger, order, order.cost)
        start = fits and fits <= now + longest and math.max(start, fits)
      end
    end
  end
  if start then is_admitted, refusals = true, nil end

  for i = 1, #stage do
    -- 3. Carry out each order.
    local order, ledger = stage[i], stage[i].ledger
    local action, window, cost = order.action, order.window, order.cost
    local is_changed, receipt = true, 0

    if refusals and refusals[order.policy] ~= nil then
      is_changed = action == CHARGE and cost > 0 and order.count_refused and refusals[order.policy]
        and window ~= AT_ONCE and ledger.used < MOST_USED
      if is_changed then add(ledger, order, cost, now) end
    elseif action == CHARGE or action == PEEK then
      is_changed = action == CHARGE and cost > 0 and is_admitted
      if is_changed and order.provisional then
        ledger.provisional, ledger.provisional_until = ledger.provisional + cost, now + LEASE
      end
      if is_changed then receipt = add(ledger, order, cost, window ~= AT_ONCE and start or now) end
    elseif action == AMEND or action == RENEW then
      local change = action == RENEW and -cost or cost - order.old_cost
      if order.was_provisional then ledger.provisional = ledger.provisional - order.old_cost end
      if order.provisional then
        ledger.provisional, ledger.provisional_until = ledger.provisional + cost, now + LEASE
      end
      ledger.provisional = math.max(ledger.provisional, 0)
      receipt = order.receipt
      if window ~= BUCKET then change = math.min(change, math.max(MOST_USED - ledger.used, 0)) end

      if window == BUCKET and change > 0 then
        local drained_at = math.max(receipt > 0 and receipt or ledger.newest, ledger.at)
        receipt = drained_at + overfill(ledger, change * order.period, order)
      elseif window == BUCKET and change < 0 then
        local taken = math.min(-change * order.period, math.max(receipt - ledger.at, 0) * order.amount)
        set_level(ledger, ledger.level - taken, order, ledger.newest)
        receipt = receipt - math.floor(taken / order.amount)
      elseif change > 0 and receipt <= now then
        receipt = add(ledger, order, change, now)
      elseif change ~= 0 and receipt > now then
        local index, expiry = ledger.stop - 1, ledger.newest
        while index > ledger.first and expiry > receipt do
          expiry = expiry - entry(ledger, index)
          index = index - 1
        end
        if ledger.used > 0 and expiry == receipt then
          local gap, amount = entry(ledger, index)
          change = math.max(change, -amount)
          put(ledger, index, gap, amount + change)
          ledger.used = ledger.used + change
          while ledger.used > 0 and select(2, entry(ledger, ledger.stop - 1)) == 0 do cut(ledger, ledger.newest) end
          while ledger.used > 0 and select(2, entry(ledger, ledger.first)) == 0 do drop_oldest(ledger) end
        elseif change > 0 and ledger.used > 0 and window == FIXED then
          receipt = append(ledger, ledger.newest, change)
        elseif change > 0 then
          receipt = rounded(ledger, receipt, order)
          local later = cut(ledger, receipt)
          append(ledger, receipt, change)
          for j = #later, 1, -1 do append(ledger, later[j].expiry, later[j].amount) end
        end
      end
      if action == RENEW then receipt = add(ledger, order, cost, now) end
    end

    -- 4. Write it. A key outlives its last charge by a second, so its expiry needs moving only once a second.
    if is_changed and ledger.used == 0 then
      redis.call('DEL', ledger.key)
    elseif is_changed then
      local life = string.format('%d', ledger.newest - now + 1000)
      if window == BUCKET then
        local lease_end = ledger.is_overdrawn and OVERDRAWN or ledger.provisional_until
        local value = struct.pack(BUCKET_VALUE, ledger.level, ledger.at, ledger.newest, ledger.provisional, lease_end)
        redis.call('SET', ledger.key, value, 'PX', life)
      else
        local head = struct.pack(HEAD, ledger.used, ledger.oldest, ledger.newest, ledger.provisional,
          ledger.provisional_until, ledger.first, ledger.stop, ledger.room, ledger.gap_width, ledger.amount_width)
        if ledger.is_repacked then
          redis.call('SET', ledger.key, head .. ledger.entries, 'PX', life)
        else
          redis.call('SETRANGE', ledger.key, '0', head)
          if math.floor(ledger.newest / 1000) ~= math.floor(ledger.stored_newest / 1000) then
            redis.call('PEXPIRE', ledger.key, life)
          end
        end
      end
    end

    -- 5. Give its verdict.
    local used, wait = ledger.used, 0
    if action ~= CHARGE and action ~= PEEK then cost = 1 end
    if cost > order.capacity then
      wait = NEVER
    elseif cost > 0 and used + cost > order.capacity then
      wait = window == AT_ONCE and SHORT_WAIT or fits_at(ledger, order, cost) - now
      if used - ledger.provisional + cost <= order.capacity then wait = math.min(wait, SHORT_WAIT) end
    end
    local reset_at = used == 0 and now or window == AT_ONCE and now + SHORT_WAIT or ledger.newest
    local refused = order.refused and not start
    reply = reply .. struct.pack(VERDICT, refused and 1 or 0, refused and order.busy and 1 or 0, used,
      math.min(ledger.provisional, used), wait, reset_at, receipt, start and start - now or 0)
  end
end
return reply
