"""The whole site's sign-ins, from the sign-in log."""

from collections import Counter, defaultdict
from datetime import datetime

from django.db.models import Q, QuerySet, Sum

from ratelimits.conf import get_conf
from ratelimits.engine.activity_documents import HOUR
from ratelimits.engine.record_rows import as_stored
from ratelimits.lockout import is_on
from ratelimits.models import SignInEvent
from ratelimits.models.overrides import USER_KEY, shown_subjects
from ratelimits.operations.activity import SPANS, Span, Tally

MOST_EVENTS = 50_000  # The lists read this many failures and as many successes, the newest first.
_FAILED = Q(outcome="failed")
_SUCCEEDED = Q(outcome="succeeded")


def is_logged() -> bool:
    return is_on() and get_conf().sign_in_log_days > 0


def _events_since(start: datetime) -> QuerySet[SignInEvent]:
    # This bound comes before that of `current()`, because SQLite searches its index by the first that it finds.
    return SignInEvent.objects.filter(last_at__gte=start).current()


def _tally(start: datetime, end: datetime) -> Tally:
    """A query for each hour is faster than one that works out the hour of each row."""
    events = _events_since(start).filter(last_at__lt=end)
    sums = events.aggregate(
        allowed=Sum("count", filter=_SUCCEEDED, default=0), refused=Sum("count", filter=_FAILED, default=0)
    )
    return Tally(**sums)


class SignInActivity:
    """In its tallies, successes are ``allowed`` and failures are ``refused``. Each list has at most ``most`` rows.

    An IPv6 address is its /64 here, as it is to the limits.
    """

    def __init__(self, span: Span, most: int | None) -> None:
        self.span = span if span.step == HOUR else SPANS["day"]  # The log has no minutes.
        bounds = [(as_stored(hour * HOUR), as_stored((hour + 1) * HOUR)) for hour in self.span.numbers()]
        self.hours = [(start, _tally(start, end)) for start, end in bounds]
        self.series = [tally for _start, tally in self.hours]
        self.total = Tally.total(self.series)

        start, _end = bounds[0]
        failed = _events_since(start).filter(_FAILED).exclude(network="")
        failures = failed.values_list("network", "user_pk", "count")[:MOST_EVENTS]
        self.failures = Counter[str]()  # By address.
        tried = defaultdict[str, Counter[str]](Counter)  # By address, then by account. An unknown name's is empty.
        for address, user_pk, count in failures:
            self.failures[address] += count
            tried[address][user_pk] += count
        # Each has the address, its failures, the accounts that it tried, and its failures on unknown names.
        self.addresses = [
            (address, count, len(tried[address].keys() - {""}), tried[address][""])
            for address, count in self.failures.most_common(most)
        ]

        first_unread = failed[MOST_EVENTS:].first() if len(failures) == MOST_EVENTS else None
        if first_unread:  # Older failures would only make the next query slow.
            failed = _events_since(first_unread.last_at).filter(_FAILED)
        succeeded = _events_since(start).filter(_SUCCEEDED, network__in=failed.values("network")).exclude(network="")
        successes = succeeded.values_list("user_pk", "network")[:MOST_EVENTS]
        self.is_partial = MOST_EVENTS in (len(failures), len(successes))
        suspects = {}  # By the pair of an account and an address.
        for user_pk, address in successes:
            on_others = self.failures[address] - tried[address][user_pk]
            if on_others:
                suspects[USER_KEY + user_pk, address] = on_others
        self.takeover_count = len(suspects)
        # An office has failures too, but many people sign in from it, so it comes later.
        signed_in = Counter(address for _user, address in suspects)
        listed = sorted(suspects, key=lambda pair: signed_in[pair[1]] / suspects[pair])[:most]
        names = shown_subjects(user for user, _address in listed)
        # Each has the account, the address that it signed in from, and that address's failures on other accounts.
        self.takeovers = [(names[user], address, suspects[user, address]) for user, address in listed]
