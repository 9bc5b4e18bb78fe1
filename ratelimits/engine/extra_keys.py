"""``warn_at`` and ``ban`` each keep a key beside a caller's budgets. The budgets' own call decides these too."""

from collections.abc import Sequence

from ratelimits.core.decision import Budget
from ratelimits.core.orders import BAN, BANNED, CHARGE, KEEP, NEVER, PEEK, SETTLE, WARNING, Entry, Verdict
from ratelimits.stores.base import Answer


def with_extra_keys(budgets: Sequence[Budget], entries: Sequence[Entry]) -> list[Entry]:
    """The budgets' entries. A warning follows its budget, and a ban follows the last of its budgets."""
    extended = []
    for following, (budget, (key, order)) in enumerate(zip(budgets, entries, strict=True), 1):
        extended.append((key, order))
        if budget.origin and budget.policy.warn_at and order.action in (CHARGE, KEEP, SETTLE):
            mark = -(-order.capacity * budget.policy.warn_at // 100)
            # The key has the mark in it, so a caller whose limit is raised is warned again.
            extended.append((f"warned:{mark}:{key}", order._replace(window=WARNING, capacity=mark, cost=0)))
        if budget.ban and order.action <= PEEK and (following == len(budgets) or budgets[following].ban != budget.ban):
            extended.append(budget.ban)
    return extended


def own_verdicts(budgets: Sequence[Budget], sent: Sequence[Entry], answer: Answer) -> list[Verdict]:
    """The budgets' verdicts, in which a ban leaves nothing. Those that have just run low are flagged."""
    now, verdicts = answer
    own: list[Verdict] = []
    for (key, order), verdict in zip(sent, verdicts, strict=False):
        if order.window < WARNING:
            own.append(verdict)
        elif order.window == WARNING and verdict[-1]:
            budgets[len(own) - 1].ran_low = True
        elif order.window == BAN and verdict[0]:
            for at, (_, _, wait, reset, _) in enumerate(own):
                if budgets[at].ban == (key, order):
                    longer = NEVER if wait == NEVER else max(wait, verdict[2])
                    own[at] = BANNED, 0, longer, max(reset, now + verdict[2]), 0
    return own
