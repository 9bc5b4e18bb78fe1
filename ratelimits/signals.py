"""Signals that a site may receive."""

from django.dispatch import Signal

# For each refusal by a policy or a block. Arguments: `request` (None for a call given `key=`) and `decision`.
request_refused = Signal()
