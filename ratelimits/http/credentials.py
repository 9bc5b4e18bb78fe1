"""Charging each guess to the policies that count ``bad_credentials``.

A request is charged for one guess before its view runs. That charge is given back when a credential is accepted and
kept when one is wrong, so each further guess needs a charge of its own.
"""

from typing import Any

from django.contrib.auth.signals import user_logged_in, user_login_failed
from django.dispatch import receiver

from ratelimits.core.policies import BAD_CREDENTIALS
from ratelimits.engine.charges import Charges, applicable
from ratelimits.engine.reservations import Reservation
from ratelimits.http.state import RequestState, current_request, state_of


def charge_guess(state: RequestState) -> Reservation | None:
    """The charges for one guess, to be settled by its outcome. None if a budget has no room for it."""
    if not (state.match.counts_credentials and state.limiter and state.caller and state.reservation):
        return Reservation()
    due = [
        policy
        for policy in state.match.policies
        if policy.spec.counts == BAD_CREDENTIALS
        and policy.name in state.applied
        and not state.reservation.awaits_outcome(policy.name)
    ]
    if due:
        charges = Charges(state.caller, applicable(state.caller, due, state.applied))
        state.add(decision := state.limiter.decide(charges, state.reservation))
        if not decision.allowed:
            return None
    return state.reservation.split_off(BAD_CREDENTIALS)


def accepted(state: RequestState) -> None:
    if state.reservation:
        state.reservation.split_off(BAD_CREDENTIALS).settle(())


def rejected(state: RequestState, guess: Reservation | None = None) -> None:
    """A guess was checked and was wrong. It stays charged whatever the response."""
    state.wrong_guesses += 1
    if guess := guess or charge_guess(state):
        guess.settle([BAD_CREDENTIALS])


@receiver(user_login_failed)
def _sign_in_failed(**kwargs: Any) -> None:
    if request := current_request.get():
        state = state_of(request)
        if not state.sign_in_counted:
            rejected(state)
        state.sign_in_counted = False


@receiver(user_logged_in)
def _signed_in(**kwargs: Any) -> None:
    if request := current_request.get():
        accepted(state_of(request))
