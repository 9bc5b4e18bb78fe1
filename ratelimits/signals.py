"""Signals that a site may receive."""

from django.dispatch import Signal

# For each refusal by a policy or a block. Arguments: `request` (None for a call given `key=`) and `decision`.
request_refused = Signal()
# When a budget reaches a mark of `warn_at`. Arguments: `request` and `key` (or None), `decision`, `budget`, `percent`.
budget_low = Signal()

# When an account's count reaches the rule's limit. Arguments: `user`, `request` (or None) and `locked_until`.
account_locked = Signal()
# When an operator, `unlock()` or a new password ends a lock early. Argument: `user`.
account_unlocked = Signal()
