"""What the sign-in log says of one account or one address."""

from collections.abc import Iterable
from typing import Any

from django.db.models import Q
from django.utils.translation import gettext as _

from ratelimits.core.addresses import parse_address
from ratelimits.models import SignInEvent
from ratelimits.models.overrides import USER_KEY, shown_subjects
from ratelimits.operations.identity import Identity

MOST_EVENTS = 1000
_SUCCEEDED = Q(outcome=SignInEvent.Outcome.SUCCEEDED)


def sign_in_log(who: Identity, text: str) -> dict[str, Any]:
    """Two query sets by their titles, so that a flood of guesses cannot bury the rest. The guesses come first."""
    if who.user:
        events = SignInEvent.objects.for_user(who.user)
        successes = events.filter(_SUCCEEDED).exclude(address="")
        known = set(successes.values_list("address", flat=True)[:MOST_EVENTS])
        # An unlock has the address of whoever made it, which is no guesser's.
        apart = _SUCCEEDED | Q(address__in=known) | Q(outcome=SignInEvent.Outcome.UNLOCKED)
        first_title = _("Attempts from addresses where this account has not signed in")
        second_title = _("Attempts from addresses where this account has signed in, and unlocks")
    # The log has whole IPv6 addresses, of which an identity keeps only the /64.
    elif address := parse_address(text.strip().removeprefix("ip:")) or parse_address(who.network):
        events = SignInEvent.objects.current().filter(address=address.text)
        apart = _SUCCEEDED
        first_title = _("Accounts that this address tried")
        second_title = _("Accounts that this address signed in to")
    else:
        return {}
    return {first_title: events.exclude(apart)[:MOST_EVENTS], second_title: events.filter(apart)[:MOST_EVENTS]}


def with_accounts(events: Iterable[SignInEvent]) -> list[tuple[SignInEvent, str]]:
    """Each with its account as a subject, which is empty for a name that matches no account."""
    names = shown_subjects(USER_KEY + event.user_pk for event in events if event.user_pk)
    return [(event, names.get(USER_KEY + event.user_pk, "")) for event in events]
