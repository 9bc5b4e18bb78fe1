-- The twin of core/ledger.py, which explains the arithmetic under the same names: change both together.
-- KEYS are budgets. ARGV[1] packs the time (0 for the server's clock) and then one order for each key.
-- The reply packs the time and then the verdicts.
--
-- Redis allocates each function, table and shared variable anew for every call, which is much of a call's cost.
-- So `Ledger` and `Bucket` are built only when an order needs them, and `in_full` only for more than a plain charge.
-- A constant is declared where it is used, and a table gets all its fields at once.

local now = struct.unpack('<d', ARGV[1])
if now == 0 then
  local clock = redis.call('TIME')
  now = clock[1] * 1000 + math.floor(clock[2] / 1000)
end

-- Days are counted in 400-year eras of years that begin on 1 March, so a leap day comes last.
local function calendar_end(period, anchor)
  if anchor then return now - (now - anchor) % period + period end
  local DAY = 86400000
  if period <= 7 * DAY then return now - (now + 3 * DAY) % period + period end
  local floor, today = math.floor, math.floor(now / DAY)
  local day = (today + 719468) % 146097
  local year = floor((day - floor(day / 1460) + floor(day / 36524) - floor(day / 146096)) / 365)
  day = day - (365 * year + floor(year / 4) - floor(year / 100))
  local leap = (year + 1) % 4 == 0 and ((year + 1) % 100 ~= 0 or year == 399)
  local next_month = floor((153 * (floor((5 * day + 2) / 153) + 1) + 2) / 5)
  return (today - day + math.min(next_month, leap and 366 or 365)) * DAY
end

-- A ledger's entries are in `tape`, from `base` on. A long one has no `tape`: it is read by the page and
-- written in place, so that its length costs nothing.
local function Ledger(in_full)
  local HEAD, HEAD_SIZE = '<dddddHHHBB', 48

  local function entry(book, index)
    local size, bytes, at = book.gap_width + book.amount_width, book.tape
    if bytes then
      at = book.base + index * size
    else
      at = index % 32 * size
      local from = HEAD_SIZE + index * size - at
      if book.page_from ~= from then
        book.page_from, book.page = from, redis.call('GETRANGE', book.key, from, from + 32 * size - 1)
      end
      bytes = book.page
    end
    local layout = string.char(62, 73, 48 + book.gap_width, 73, 48 + book.amount_width) -- Such as '>I2I1'.
    local gap, amount = struct.unpack(layout, bytes, at + 1)
    return gap, amount
  end

  local function put(book, index, gap, amount)
    local gap_width, amount_width, first, stop = book.gap_width, book.amount_width, book.first, book.stop
    local old_size = gap_width + amount_width
    while gap >= 256 ^ gap_width do gap_width = gap_width + 1 end
    while amount >= 256 ^ amount_width do amount_width = amount_width + 1 end
    local size, layout = gap_width + amount_width, string.char(62, 73, 48 + gap_width, 73, 48 + amount_width)
    local packed, tape, base = struct.pack(layout, gap, amount), book.tape, book.base
    if not tape and size == old_size and index < book.room then
      book.page_from = nil
      return redis.call('SETRANGE', book.key, HEAD_SIZE + index * size, packed)
    end
    -- Repack: drop expired entries, widen the fields if need be, and make room.
    if size > old_size then
      local entries = {}
      for i = first, stop - 1 do entries[#entries + 1] = struct.pack(layout, entry(book, i)) end
      tape, base = table.concat(entries), -first * size
    end
    tape = tape or redis.call('GET', book.key)
    local count = math.max(stop, index + 1) - first
    tape = string.sub(tape, base + first * size + 1, base + index * size) .. packed
      .. (index + 1 < stop and string.sub(tape, base + index * size + size + 1, base + stop * size) or '')
      .. (count >= 32 and string.rep('\0', (4 + math.floor(count / 64)) * size) or '')
    book.tape, book.base, book.first, book.stop, book.room = tape, 0, 0, stop - first, #tape / size
    book.gap_width, book.amount_width = gap_width, amount_width
  end

  local function open(order, data)
    local SHORT = 256 -- As much of a value as is read at first.
    local used, oldest, newest, unsettled, unsettled_until, first, stop, room, gap_width, amount_width, size
    if #data > HEAD_SIZE then
      used, oldest, newest, unsettled, unsettled_until, first, stop, room, gap_width, amount_width =
        struct.unpack(HEAD, data)
      size = HEAD_SIZE + room * (gap_width + amount_width)
    end
    local is_ours = size and #data == (size < SHORT and size or SHORT) and first < stop and stop <= room
      and gap_width <= 6 and amount_width <= 6 and gap_width * amount_width > 0
    if not (is_ours and newest > now) then
      used, oldest, newest, unsettled, unsettled_until = 0, now, now, 0, unsettled_until or 0
      first, stop, room, gap_width, amount_width, data, size = 0, 0, 0, 1, 1, '', 0
    end
    local book = {
      key = order.key, used = used, oldest = oldest, newest = newest, stored_newest = newest,
      unsettled = unsettled, unsettled_until = unsettled_until, tape = size <= SHORT and data, base = HEAD_SIZE,
      first = first, stop = stop, room = room, gap_width = gap_width, amount_width = amount_width,
    }
    while book.used > 0 and book.oldest <= now do
      book.used, book.first = book.used - select(2, entry(book, book.first)), book.first + 1
      book.oldest = book.oldest + entry(book, book.first)
    end
    return book
  end

  -- A key outlives its last charge by a second, so its expiry needs moving only once a second.
  local function dump(book, key, life)
    local head = struct.pack(HEAD, book.used, book.oldest, book.newest, book.unsettled, book.unsettled_until,
      book.first, book.stop, book.room, book.gap_width, book.amount_width)
    if book.base == 0 then return redis.call('SET', key, head .. book.tape, 'PX', life) end -- It was repacked.
    redis.call('SETRANGE', key, '0', head)
    if math.floor(book.newest / 1000) ~= math.floor(book.stored_newest / 1000) then redis.call('PEXPIRE', key, life) end
  end

  local function fits_at(book, order)
    local allowed = order.capacity - order.cost
    if book.used - allowed <= allowed then
      local index, expiry, left = book.first, book.oldest, book.used - select(2, entry(book, book.first))
      while left > allowed do
        local gap, amount = entry(book, index + 1)
        index, expiry, left = index + 1, expiry + gap, left - amount
      end
      return expiry
    end
    local index, expiry, gap, kept = book.stop - 1, book.newest, entry(book, book.stop - 1)
    while kept <= allowed do
      local earlier_gap, amount = entry(book, index - 1)
      index, expiry, gap, kept = index - 1, expiry - gap, earlier_gap, kept + amount
    end
    return expiry
  end

  -- With `exact`, it only rounds that expiry.
  local function new_expiry(book, order, exact)
    local SLIDING, FIXED, CALENDAR, EXACT_CHARGES, GROUPS = 1, 2, 3, 5000, 2500
    local window, period, expiry = not exact and order.window, order.period, exact or now + order.period
    if window == SLIDING then return math.ceil(math.floor(now * 6 / period) * period / 6) + period end
    if window == CALENDAR then return calendar_end(period, order.anchor) end
    if window == FIXED and book.used > 0 and book.newest > now then return book.newest end
    if book.stop - book.first < EXACT_CHARGES then return expiry end
    return expiry + -expiry % math.ceil(period / GROUPS)
  end

  -- With `expiry` and `cost`, it is Python's `append`.
  local function add(book, order, expiry, cost)
    expiry, cost = expiry or new_expiry(book, order), cost or order.cost
    if order.anchor and book.used > 0 and expiry < book.newest and (book.newest - expiry) % order.period ~= 0 then
      cost, book.used, book.first = cost + book.used, 0, book.stop
    end
    if book.used > 0 and expiry <= book.newest then
      local gap, amount = entry(book, book.stop - 1)
      put(book, book.stop - 1, gap, amount + cost)
    else
      if book.used == 0 then book.oldest, book.newest = expiry, expiry end
      put(book, book.stop, expiry - book.newest, cost)
      book.stop, book.newest = book.stop + 1, expiry
    end
    book.used = book.used + cost
    return book.newest
  end

  if not in_full then return { open = open, dump = dump, fits_at = fits_at, add = add } end

  local function cut(book, expiry)
    local later = {}
    while book.used > 0 and book.newest >= expiry do
      local gap, amount = entry(book, book.stop - 1)
      later[#later + 1] = { book.newest, amount }
      book.stop, book.newest, book.used = book.stop - 1, book.newest - gap, book.used - amount
    end
    return later
  end

  local function amend(book, order, change)
    local MOST_USED, receipt, index, expiry = 2 ^ 47, order.receipt, book.stop - 1, book.newest
    change = math.min(change, math.max(MOST_USED - book.used, 0))
    while index > book.first and expiry > receipt and receipt > 0 do
      index, expiry = index - 1, expiry - entry(book, index)
    end
    if book.used == 0 or expiry ~= receipt then
      if change <= 0 or (0 < receipt and receipt <= now) then return receipt end
      if receipt == 0 then return add(book, order, nil, change) end
      receipt = new_expiry(book, order, receipt)
      local later = cut(book, receipt)
      add(book, order, receipt, change)
      for i = #later, 1, -1 do add(book, order, later[i][1], later[i][2]) end
      return receipt
    end
    local gap, amount = entry(book, index)
    put(book, index, gap, math.max(amount + change, 0))
    book.used = book.used + math.max(change, -amount)
    while book.stop > book.first and select(2, entry(book, book.stop - 1)) == 0 do
      book.stop, book.newest = book.stop - 1, book.newest - entry(book, book.stop - 1)
    end
    while book.used > 0 and select(2, entry(book, book.first)) == 0 do
      book.first = book.first + 1
      book.oldest = book.oldest + entry(book, book.first)
    end
    return receipt
  end

  local function warn(note, order, book, write)
    local used = book.used - book.unsettled
    local is_warned = note.used > 0 and 2 * math.min(book.before, used) >= order.capacity
    local is_low = used >= order.capacity
    order.receipt = is_low and book.newest or is_warned and note.newest or now
    if order.receipt ~= note.newest then
      note = open(order, '')
      amend(note, order, 1)
      write(note, order)
    end
    return struct.pack('<i8i8i8i8i8', 0, 0, 0, now, is_low and not is_warned and 1 or 0)
  end

  return { open = open, dump = dump, fits_at = fits_at, add = add, amend = amend, cut = cut, warn = warn }
end

local function Bucket(in_full)
  local function fill(book, order, level, empty_by)
    book.level = math.max(level, 0)
    book.used = math.min(math.ceil(book.level / order.period), order.capacity)
    book.newest = math.min(book.at + math.ceil(book.level / order.amount), empty_by)
  end

  local function open(order, data)
    local DAY, OVERDRAWN, brim = 86400000, -1, order.capacity * order.period
    local level, at, empty_at, unsettled, unsettled_until = 0, now, now, 0, 0
    if #data == 40 then level, at, empty_at, unsettled, unsettled_until = struct.unpack('<ddddd', data) end
    if unsettled_until ~= OVERDRAWN then empty_at = math.min(empty_at, at + math.ceil(brim / order.amount)) end
    if not (empty_at > now and at < now + DAY) then level, at, empty_at = 0, now, now end
    local book = {
      at = math.max(at, now), level = 0, used = 0, newest = 0,
      unsettled = unsettled, unsettled_until = unsettled_until,
    }
    fill(book, order, level - (book.at - at) * order.amount, empty_at)
    if unsettled_until == OVERDRAWN and book.level <= brim then book.unsettled_until = 0 end
    return book
  end

  local function dump(book, key, life)
    local value = struct.pack('<ddddd', book.level, book.at, book.newest, book.unsettled, book.unsettled_until)
    redis.call('SET', key, value, 'PX', life)
  end

  local function fits_at(book, order)
    local excess = book.level - (order.capacity - order.cost) * order.period
    return math.min(book.at + math.max(math.ceil(excess / order.amount), 1), book.newest)
  end

  local overfill

  local function add(book, order)
    local brim = order.capacity * order.period
    if now > book.at then
      overfill(book, order, math.max((now - book.at - 1) * order.amount - book.level, 0) + order.cost * order.period)
    elseif book.level < brim then
      fill(book, order, math.min(book.level + order.cost * order.period, brim), math.huge)
    end
    return book.newest
  end

  if not in_full then return { open = open, dump = dump, fits_at = fits_at, add = add } end

  function overfill(book, order, extra)
    local LONGEST_DEBT, OVERDRAWN = 732 * 86400000, -1
    extra = math.min(extra, (book.at + LONGEST_DEBT - book.newest) * order.amount)
    local span = math.ceil(extra / order.amount)
    fill(book, order, book.level + extra, book.newest + span)
    if book.level > order.capacity * order.period then book.unsettled_until = OVERDRAWN end
    return span
  end

  local function amend(book, order, change)
    if change > 0 then
      local drained_at = math.max(order.receipt > 0 and order.receipt or book.newest, book.at)
      return drained_at + overfill(book, order, change * order.period)
    end
    local taken = math.min(-change * order.period, math.max(order.receipt - book.at, 0) * order.amount)
    fill(book, order, book.level - taken, book.newest)
    return order.receipt - math.floor(taken / order.amount)
  end

  return { open = open, dump = dump, fits_at = fits_at, add = add, amend = amend }
end

local ledger, bucket

-- Returns an order, with the `book` that its key holds and the `class` of that book.
-- A key of another type, or a string that is not ours, reads as empty and is overwritten.
local function open(index)
  local ORDER, ORDER_SIZE, CLEAR, BUCKET, AT_ONCE = '<BBddddddBBBBd', 102, 5, 4, 5
  local action, window, amount, capacity, period, cost, receipt, policy, _, shadow, count_refused, unsettled, anchor =
    struct.unpack(ORDER, ARGV[1], 9 + (index - 1) * ORDER_SIZE)
  local PEEK, WARNING, class = 1, 6, ledger
  if window == BUCKET then class = bucket end
  local in_full = action > PEEK or receipt > 0 or window == WARNING
  if not class or (in_full and not class.amend) then
    if window == BUCKET then bucket = Bucket(in_full) else ledger = Ledger(in_full) end
  end
  local order = {
    key = KEYS[index], action = action, window = window, amount = amount, capacity = capacity, period = period,
    cost = cost, receipt = receipt, policy = policy, at_once = window == AT_ONCE,
    shadow = shadow == 1, count_refused = count_refused == 1, unsettled = unsettled == 1,
    class = window == BUCKET and bucket or ledger,
  }
  if anchor ~= 0 then order.anchor = anchor end -- A seventeenth field would make every order's table grow.
  local data = action == CLEAR and '' or redis.pcall('GETRANGE', order.key, '0', '255') -- An error has length 0.
  local book = order.class.open(order, data)
  if receipt > 0 and action == PEEK and window ~= BUCKET then ledger.cut(book, receipt) end
  book.unsettled = now < book.unsettled_until and math.min(book.unsettled, book.used) or 0
  order.book, book.before = book, book.used - book.unsettled
  return order
end

local function write(book, order)
  if book.used == 0 then return redis.call('DEL', order.key) end
  order.class.dump(book, order.key, string.format('%d', book.newest - now + 1000))
end

local function verdict(book, order, refused, receipt, start)
  local NEVER, SHORT_WAIT = -1, 1000
  local used, allowed, wait = book.used, order.capacity - order.cost, 0
  if start then
    wait = start - now
  elseif allowed < 0 then
    wait = NEVER
  elseif order.cost > 0 and used > allowed then
    wait = order.at_once and SHORT_WAIT or order.class.fits_at(book, order) - now
    if used - book.unsettled <= allowed then wait = math.min(wait, SHORT_WAIT) end
  end
  local reset_at = used == 0 and now or order.at_once and now + SHORT_WAIT or book.newest
  local left = used < order.capacity and order.capacity - used or 0
  return struct.pack('<i8i8i8i8i8', refused and 1 or 0, left, wait, reset_at, receipt)
end

-- Returns the stage's verdicts, and whether it was admitted. `last` is the index of its last key.
local function decide(stage, last)
  local CHARGE, WARNING, LEASE, MOST_USED = 0, 6, 60000, 2 ^ 47
  local verdicts, admitted, can_fit = '', true, nil -- `can_fit` has an answer for each policy that refuses.
  local start = stage[1].receipt > 0 and stage[1].action == CHARGE and now
  if start then -- Python's `_start`.
    for _, order in ipairs(stage) do
      local SHORT_WAIT, book, allowed = 1000, order.book, order.capacity - order.cost
      if start and order.cost > 0 and book.used > allowed then
        local fits_at = allowed >= 0 and not order.at_once and order.class.fits_at(book, order)
        start = fits_at and fits_at <= now + order.receipt and (book.before > allowed or fits_at <= now + SHORT_WAIT)
          and math.max(start, fits_at)
      end
    end
  end
  for i = 1, #stage do
    local order = stage[i]
    order.refused = order.cost > 0 and order.book.used + order.cost > order.capacity and not start
    if order.refused then
      local BAN = 7
      admitted, can_fit = admitted and order.shadow, can_fit or {}
      can_fit[order.policy] = can_fit[order.policy] ~= false and order.cost <= order.capacity and order.window ~= BAN
    end
  end
  for i = 1, #stage do
    local order, book, charged, receipt = stage[i], stage[i].book, admitted, 0
    local own_refusal = can_fit and can_fit[order.policy] ~= nil
    if own_refusal then
      local AT_ONCE, BAN, IN_FORCE, SAME_OFFENCE, MAX_BANS, ORDER_SIZE, LENGTHS_AT = 5, 7, 4096, 64, 10, 102, 71
      if order.window == BAN and book.used < SAME_OFFENCE then -- Python's `_new_ban`.
        local is_offence, room_at = false, now
        for at = i - 1, 1, -1 do
          local other = stage[at]
          if other.policy ~= order.policy or other.window == BAN then break end
          local allowed = other.capacity - other.cost
          if other.window < AT_ONCE and other.cost > 0 and allowed >= 0 and other.book.used > allowed then
            room_at = math.max(room_at, other.class.fits_at(other.book, other))
            is_offence = is_offence or (other.action == CHARGE and other.receipt == 0 and other.book.before > allowed)
          end
        end
        if is_offence then
          local offences = math.min(book.used + 1, MAX_BANS)
          local lengths_at = LENGTHS_AT + (last - #stage + i - 1) * ORDER_SIZE
          book, order.refused = ledger.open(order, ''), order.cost > 0
          ledger.add(book, order, now + struct.unpack('<I4', ARGV[1], lengths_at + 4 * (offences - 1)) * 1000, IN_FORCE)
          ledger.add(book, order, room_at, SAME_OFFENCE)
          ledger.add(book, order, book.newest + order.period, offences)
          write(book, order)
        end
      end
      charged = order.count_refused and can_fit[order.policy] and not order.at_once and book.used < MOST_USED
    end
    if charged and order.cost > 0 and order.action == CHARGE then
      if order.unsettled and not own_refusal then
        book.unsettled, book.unsettled_until = book.unsettled + order.cost, now + LEASE
      end
      local present = now
      if start and not order.at_once then now = start end -- Where Python passes `add` the time.
      receipt, now = order.class.add(book, order), present
      write(book, order)
    end
    verdicts = verdicts .. (order.window == WARNING and ledger.warn(book, order, stage[i - 1].book, write)
      or verdict(book, order, order.refused, own_refusal and 0 or receipt, start))
  end
  return verdicts, admitted
end

-- Run.
local PEEK, ORDER_SIZE, FIRST_STAGE_AT = 1, 102, 59
local WARNING, reply, stage, previous = 6, struct.pack('<i8', now), nil, nil
for index = 1, #KEYS do
  local order = open(index)
  if order.action > PEEK and order.window == WARNING then
    reply = reply .. ledger.warn(order.book, order, previous, write)
  elseif order.action > PEEK then -- Python's `_settle`.
    local GIVE_BACK, RENEW, SETTLE, LEASE, book = 2, 4, 6, 60000, order.book
    if order.action == GIVE_BACK or order.action == RENEW then order.class.amend(book, order, -order.cost) end
    local LENGTHS_AT = 71
    if order.unsettled and not (order.receipt <= now and order.action ~= SETTLE
      and struct.unpack('<I4', ARGV[1], LENGTHS_AT + (index - 1) * ORDER_SIZE) > 0) then
      local change = order.action == SETTLE and order.cost or -order.cost
      book.unsettled = math.max(book.unsettled + change, 0)
      if change >= 0 and book.unsettled > 0 then book.unsettled_until = now + LEASE end
    end
    local receipt = order.action == RENEW and order.class.add(book, order) or 0
    if order.action == SETTLE then receipt, order.cost = order.class.amend(book, order, order.cost), 1 end
    write(book, order)
    reply, previous = reply .. verdict(book, order, false, receipt), book
  else
    if stage then stage[#stage + 1] = order else stage = { order } end
    local orders, next_stage_at = ARGV[1], FIRST_STAGE_AT + index * ORDER_SIZE
    if next_stage_at > #orders or orders:byte(next_stage_at) ~= orders:byte(next_stage_at - ORDER_SIZE) then
      local verdicts, admitted = decide(stage, index)
      reply, stage = reply .. verdicts, nil
      if not admitted then break end
    end
  end
end
return reply
