"""What the sign-in log says of one account or one address."""

from collections.abc import Iterable
from typing import Any

from django.db.models import Q
from django.utils.translation import gettext as _

from ratelimits.models import SignInEvent
from ratelimits.models.overrides import USER_KEY, shown_subjects
from ratelimits.operations.identity import Identity

MOST_EVENTS = 1000
_SUCCEEDED = Q(outcome=SignInEvent.Outcome.SUCCEEDED)


def sign_in_log(who: Identity) -> dict[str, Any]:
    """Two query sets by their titles, so that a flood of guesses cannot bury the rest. The guesses come first."""
    if who.user:
        events = SignInEvent.objects.for_user(who.user)
        successes = events.filter(_SUCCEEDED).exclude(network="")
        known = set(successes.values_list("network", flat=True)[:MOST_EVENTS])
        # An unlock has the address of whoever made it, which is no guesser's.
        apart = _SUCCEEDED | Q(network__in=known) | Q(outcome=SignInEvent.Outcome.UNLOCKED)
        first_title = _("Attempts from addresses where this account has not signed in")
        second_title = _("Attempts from addresses where this account has signed in, and unlocks")
    elif who.network and not who.is_range:
        events = SignInEvent.objects.current().filter(network=who.network)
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
