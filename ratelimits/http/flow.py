"""A request's way through the limiter: `check` before the view, and `close` after it.

Policies that need no identity are checked first, so that wrong credentials count and a flood loads no user. The
others are checked once the caller has been authenticated. Async twins have an ``a`` prefix.
"""

from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

from asgiref.sync import sync_to_async
from django.db import connections
from django.http import HttpRequest, HttpResponseBase
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.permissions import SAFE_METHODS

from ratelimits.callers.addresses import client_address
from ratelimits.callers.caller import Caller
from ratelimits.core.addresses import Address
from ratelimits.core.decision import Decision
from ratelimits.core.ledger import DAY_MS
from ratelimits.engine.activity import recorder
from ratelimits.engine.attempts import charges_for_refusal, owed_for_refusal
from ratelimits.engine.charges import Charges, applicable
from ratelimits.engine.limiter import Limiter, aget_limiter, get_limiter
from ratelimits.engine.reservations import Reservation, outcomes_of
from ratelimits.exceptions import PolicyMissing, RateLimited, missing_policy
from ratelimits.http import credentials
from ratelimits.http.headers import add_headers, refusal_response, take_place
from ratelimits.http.state import (
    ADDRESS_CHECKED,
    IDENTITY_CHECKED,
    UNCHECKED,
    RequestState,
    current_request,
    forget_state,
    state_of,
)
from ratelimits.http.streaming import is_small, release_when_sent
from ratelimits.http.unresolved import as_drf_request, is_redirected_by_django, resolve_late
from ratelimits.signals import request_refused
from ratelimits.utils.caches import BoundedDict
from ratelimits.utils.clock import now_ms
from ratelimits.utils.internals import is_plainly_anonymous, unwrap
from ratelimits.utils.wrappers import api_inside

Names = tuple[str, ...]
# A wrapper around an API view may do work of its own and never call that view. Its check then comes too late to refuse.
# By view and address, this has until when such a caller is checked before the wrapper runs.
_refused_too_late = BoundedDict[tuple[Any, Address], int]()


def serve(request: HttpRequest, get_response: Callable[[HttpRequest], HttpResponseBase]) -> HttpResponseBase:
    """Get the response and close the request, unless an entry point further out will."""
    state = state_of(request)
    if state.will_close:
        return get_response(request)
    state.will_close = True
    token = current_request.set(request)
    try:
        return close(state, request, get_response(request))
    except BaseException:
        abandon(state)
        raise
    finally:
        current_request.reset(token)
        forget_state(request)


async def aserve(
    request: HttpRequest, get_response: Callable[[HttpRequest], Awaitable[HttpResponseBase]]
) -> HttpResponseBase:
    state = state_of(request)
    if state.will_close:
        return await get_response(request)
    state.will_close = True
    token = current_request.set(request)
    try:
        return await aclose(state, request, await get_response(request))
    except BaseException:
        # When an ASGI client leaves, a sync view runs on. This waits behind it, on its thread.
        await sync_to_async(abandon)(state)
        raise
    finally:
        current_request.reset(token)
        forget_state(request)


def is_plain(view: Any, request: HttpRequest) -> bool:
    """False for a view that an API framework authenticates, whose check is finished by that framework's adapter."""
    if not _holds_api(view):
        return True
    return bool(_refused_too_late) and _refused_too_late.get((view, client_address(request)), 0) > now_ms()


@cache
def _holds_api(view: Any) -> bool:
    return api_inside(view) is not None


def check(state: RequestState, request: Any, *, authenticated: bool, scopes: Names = (), required: Names = ()) -> bool:
    """Decide whatever can be decided now and has not been. False means refused.

    ``authenticated`` is false where an API framework has yet to find the caller. The view names the policies in
    ``scopes`` and ``required``, and the latter must exist.
    """
    limiter = state.limiter = state.limiter or get_limiter()
    for which in _checks_due(state, limiter, request, scopes, required, authenticated=authenticated):
        if state.refusal:
            break
        charges = _charges(state, limiter, request, which)
        if charges:
            state.add(limiter.decide(charges, state.reservation))
            if _needs_follow_up(state):
                _follow_up(state, request)
    return not state.refusal


async def acheck(state: RequestState, request: HttpRequest, *, authenticated: bool, required: Names = ()) -> bool:
    limiter = state.limiter = state.limiter or await aget_limiter()
    for which in _checks_due(state, limiter, request, (), required, authenticated=authenticated):
        if state.refusal:
            break
        if _may_block(state, limiter, request, which):
            charges = await sync_to_async(_charges)(state, limiter, request, which)
        else:
            charges = _charges(state, limiter, request, which)
        if charges:
            state.add(await limiter.adecide(charges, state.reservation))
            if _needs_follow_up(state):
                await sync_to_async(_follow_up)(state, request)
    return not state.refusal


def _checks_due(
    state: RequestState, limiter: Limiter, request: Any, scopes: Names, required: Names, *, authenticated: bool
) -> tuple[int, ...]:
    """Match the request to its policies. Returns the checks to make, each of which is one call to the store."""
    rules = limiter.rules
    names = scopes + required
    if state.checked == UNCHECKED or (names and not state.match.names.issuperset(names)):
        state.match = rules.matcher.match(unwrap(request), state.match.given + names, required)
    match = state.match
    if authenticated:
        state.checked = IDENTITY_CHECKED
    elif state.checked == UNCHECKED:
        state.checked = ADDRESS_CHECKED
    if not rules.enabled:
        return ()
    has_address_check = match.address_policies or match.missing or rules.overrides.blocks
    if not has_address_check:
        return (IDENTITY_CHECKED,) if authenticated and match.policies else ()
    if not authenticated:
        return (ADDRESS_CHECKED,)
    if isinstance(request, HttpRequest) and not is_plainly_anonymous(request):
        return ADDRESS_CHECKED, IDENTITY_CHECKED  # There is a session's user to load in between.
    return (IDENTITY_CHECKED,)  # There is nobody to load, so one call takes all of the policies.


def _charges(state: RequestState, limiter: Limiter, request: Any, which: int) -> Charges | None:
    """What is due in this check. This may load the user and run the site's functions."""
    match = state.match
    overrides = limiter.rules.overrides
    if match.is_open_to_operators and is_operator(getattr(request, "user", None)):
        return None  # Whatever else is refused, an operator can get in to fix it.
    if match.missing:
        state.set_refusal(missing_policy(match.missing))
        return None
    policies = match.policies if which == IDENTITY_CHECKED else match.address_policies
    needs_identity = which == IDENTITY_CHECKED and (match.needs_identity or overrides.blocks_by_identity)
    if state.applied:  # One that did not apply stays open: a later entry point may yet know a token's user.
        policies = tuple(policy for policy in policies if policy.name not in state.applied)
    if not (policies or overrides.blocks or (needs_identity and match.counts_credentials)):
        return None
    caller = state.caller = Caller(limiter.rules, request, match)
    if needs_identity:
        caller.identify()
    charges = Charges(caller, applicable(caller, policies, state.applied))
    if charges.needs_reservation and not state.reservation:
        state.reservation = Reservation()
    return charges


def is_operator(user: Any) -> bool:
    """Whether the user is staff with any of this app's permissions. Each page asks for its own."""
    return getattr(user, "is_staff", False) and bool(user.has_module_perms("ratelimits"))


def _may_block(state: RequestState, limiter: Limiter, request: HttpRequest, which: int) -> bool:
    """Whether `_charges` must stay off the event loop."""
    match = state.match
    if which == ADDRESS_CHECKED:
        return match.address_may_block
    if match.may_block:
        return True
    overrides = limiter.rules.overrides
    if not (match.needs_identity or overrides.blocks_by_identity):
        return False
    return bool(overrides.identity_kinds) or not is_plainly_anonymous(request)


def enter_api(state: RequestState, api_request: Any) -> None:
    """An API is about to authenticate. If its view was taken for a plain one, undo what was charged on that belief."""
    if state.checked == IDENTITY_CHECKED and not (state.api_request or state.refusal):
        state.reopen()
    state.api_request = api_request


def _needs_follow_up(state: RequestState) -> bool:
    if state.refusal:
        return state.match.counts_refusals or bool(request_refused.receivers)
    return state.match.counts_credentials


def _follow_up(state: RequestState, request: Any) -> None:
    if state.decision and state.refusal:
        _count_refusal(state)
        signal_refusal(request, state.decision)
    elif state.caller and state.caller.user_pk is not None:
        credentials.accepted(state)


def _count_refusal(state: RequestState) -> None:
    """Charge the policies that count a request although another has refused it."""
    assert state.limiter and state.caller and state.decision
    caller = state.caller
    policies = state.match.policies
    if state.checked != IDENTITY_CHECKED and credentials.may_have_token(caller.http):
        policies = state.match.address_policies  # The token stays unchecked, so nobody knows who is calling.
    owed = owed_for_refusal(state.decision, policies)
    if not any(policy.needs_identity for policy in owed):
        policies = state.match.address_policies
    elif not caller.identified:
        caller.identify()
    for charges in charges_for_refusal(caller, owed, policies):
        state.add(state.limiter.decide(charges))


def signal_refusal(request: Any, decision: Decision) -> None:
    if request_refused.receivers:
        request_refused.send_robust(Decision, request=request and unwrap(request), decision=decision)


def refuse(state: RequestState, request: HttpRequest) -> HttpResponseBase:
    """Render the request's refusal. Its limit headers are added on the way out."""
    assert state.decision and state.refusal
    state.rendered = state.refusal
    if not state.refusal.budget and state.refusal.code.startswith(("SIGN_IN_", "policy_missing")):
        recorder.record_other(request, state.match.route, state.refusal, state.decision.now_ms)
    return refusal_response(state.match.responder, request, state.decision, state.refusal)


def answer_raised(state: RequestState, request: HttpRequest, error: RateLimited | PolicyMissing) -> HttpResponseBase:
    """Answer a refusal that was caught as an exception, and do to ``ATOMIC_REQUESTS`` what that would have done."""
    if error.decision is state.decision:  # It was raised before the view ran.
        return refuse(state, request)
    state.add(error.decision)
    response = refuse(state, request)  # First, since a site's template may read the database.
    for connection in connections.all(initialized_only=True):
        if connection.settings_dict["ATOMIC_REQUESTS"] and connection.in_atomic_block:
            connection.set_rollback(True)
    return response


async def arefuse(state: RequestState, request: HttpRequest) -> HttpResponseBase:
    if state.match.responder.wants_page(request):  # A site's template may read the database.
        return await sync_to_async(refuse)(state, request)
    return refuse(state, request)


def close(state: RequestState, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
    """Charge what the request never reached, answer a refusal, settle, and add the headers."""
    if state.checked != IDENTITY_CHECKED and not state.refusal:
        _check_on_the_way_out(state, request, response)
    if state.refusal and state.refusal is not state.rendered:
        response = take_place(request, response, refuse(state, request))
    if state.reservation:
        if state.match.ignoring_asset and response.status_code == 404:
            state.reservation.cancel_policies(state.match.ignoring_asset)
        status = None if state.refusal else response.status_code
        happened = outcomes_of(status, wrong_credentials=bool(state.wrong_guesses))
        if (state.reservation.has_slots or state.reservation.has_estimates) and not is_small(response):
            state.reservation.apply_outcome(happened, response.status_code)
            release_when_sent(state.reservation, request, response)
        else:
            state.reservation.close(happened, response.status_code)
    if state.after_view:
        _after_view(state, response)
    if state.decision:
        add_headers(state.match.responder, request, state.decision, response)
    return response


async def aclose(state: RequestState, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
    """Adding headers needs no thread, and usually that is all there is to do."""
    is_decided = state.refusal is state.rendered if state.refusal else state.checked == IDENTITY_CHECKED
    if is_decided and not (state.reservation or state.after_view):
        return close(state, request, response)
    return await sync_to_async(close)(state, request, response)


def _check_on_the_way_out(state: RequestState, request: HttpRequest, response: HttpResponseBase) -> None:
    """For an unknown path, a CSRF failure, DRF's 401 and 403, and an answer from middleware or a cache."""
    reached_view = state.checked != UNCHECKED
    is_preflight = request.method == "OPTIONS" and "HTTP_ACCESS_CONTROL_REQUEST_METHOD" in request.META
    if not reached_view and (is_preflight or is_redirected_by_django(request, response)):
        return  # The request that follows it is the one to count.
    if request.resolver_match is None:
        resolve_late(request, response)
    may_have_acted = reached_view and response.status_code < 400 and request.method not in SAFE_METHODS
    scopes = state.match.likely_names if response.status_code in (401, 403) else ()
    has_authenticated = state.api_request is not None and hasattr(request, "auth")
    best_known = state.api_request if has_authenticated else as_drf_request(request, response)
    check(state, best_known, authenticated=True, scopes=scopes)
    if state.refusal and may_have_acted:
        if request.resolver_match and not state.api_request:
            until = now_ms() + (state.refusal.wait_ms or DAY_MS)
            _refused_too_late[request.resolver_match.func, client_address(request)] = until
        state.set_refusal(None)  # A 429 would say that nothing was done.
    if not state.wrong_guesses and state.caller and isinstance(state.caller.api_error, AuthenticationFailed):
        # It was sent for a cached page, whose headers would show a right guess.
        credentials.rejected(state, token=credentials.all_that_was_sent(request))


def abandon(state: RequestState) -> None:
    """The request ends with no response. Its outcome is unknown, so its charges stay."""
    if state.reservation:
        state.reservation.close()
    _after_view(state, None)


def _after_view(state: RequestState, response: HttpResponseBase | None) -> None:
    callbacks = state.after_view
    state.after_view = ()  # A request may be abandoned while it is closing.
    for callback in callbacks:
        callback(response)
