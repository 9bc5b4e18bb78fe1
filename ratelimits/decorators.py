"""The door for one view."""

from collections.abc import Callable, Hashable
from functools import cache, partial, wraps
from inspect import isclass
from typing import Any, TypeVar, cast

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest
from django.views import View
from rest_framework.request import Request

from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.policies import parse_name
from ratelimits.core.rates import parse_rates
from ratelimits.exceptions import REFUSALS
from ratelimits.http.state import RequestState, serve
from ratelimits.throttling import add_door, admit_to_api, answer_raised, check_throttles
from ratelimits.utils.aio import off_loop, run_sync
from ratelimits.utils.urlconf import decorated

V = TypeVar("V", bound=Callable[..., Any])


def ratelimit(policy: str, *, default: str | None = None) -> Callable[[V], V]:
    """Put a view under a policy: a function, a method or a class, sync or async.

    With ``default``, such as ``"5/min"`` or ``"5/min, 100/day"``, ``migrate`` creates the policy if it is missing.
    """
    try:
        name = parse_name(policy)
        if default is not None and not parse_rates(default):
            raise InvalidValue("A policy cannot be unlimited.")
    except InvalidValue as error:
        raise ImproperlyConfigured(f"@ratelimit({quote(policy)}, default={quote(default)}): {error}") from None
    decorated[name] = decorated.get(name) or default or ""

    def decorate(view: Any) -> Any:
        if isclass(view):
            view.dispatch = _wrap(view.dispatch, name)  # type: ignore[attr-defined]
            return view
        return _wrap(view, name)

    return decorate


def _wrap(view: Any, name: str) -> Any:
    names = (*getattr(view, "ratelimit_policies", ()), name)
    # Around a whole DRF view the token's user is not known yet, so a second door goes in with its throttles.
    is_api = add_door(view)

    if iscoroutinefunction(view):

        async def wrapper(*args: Any, **kwargs: Any) -> Any:
            around_api = _enter_api(_instance(view, args)) or is_api
            return await _call(partial(view, *args, **kwargs), _request_in(args, kwargs), names, around_api, True)

    else:

        def wrapper(*args: Any, **kwargs: Any) -> Any:  # type: ignore[misc]
            instance = _instance(view, args)
            # The `dispatch` of an async class is a plain function that returns a coroutine.
            aio = isinstance(instance, View) and _is_async_class(cast(Hashable, type(instance)))
            around_api = _enter_api(instance) or is_api
            work = _call(partial(view, *args, **kwargs), _request_in(args, kwargs), names, around_api, aio)
            return work if aio else run_sync(work)

    wrapped: Any = wraps(view)(wrapper)
    wrapped.ratelimit_policies = names
    return wrapped


def _instance(view: Any, args: tuple[Any, ...]) -> Any:
    """The view whose method is being called, if any. ``method_decorator`` binds it before we see the call."""
    return getattr(getattr(view, "func", None), "__self__", args[0] if args else None)


def _enter_api(instance: Any) -> bool:
    if is_api := isinstance(instance, View) and hasattr(instance, "check_throttles"):
        instance.check_throttles = check_throttles
    return is_api


@cache
def _is_async_class(cls: Any) -> bool:
    return bool(cls.view_is_async)


def _request_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for argument in (*args[:2], kwargs.get("request")):
        if isinstance(argument, HttpRequest | Request):
            return argument
    raise TypeError("@ratelimit is for views, whose first argument is a request. Elsewhere, use charge().")


async def _call(view: Callable[[], Any], request: Any, names: tuple[str, ...], around_api: bool, aio: bool) -> Any:
    if isinstance(request, Request) and (api_view := (request.parser_context or {}).get("view")):
        await off_loop(aio, admit_to_api, request, api_view, names, True)
        return await view() if aio else view()
    visit = RequestState.of(request)
    guarded = _guard(visit, view, request, names, around_api, aio)
    if visit.owned:
        return await guarded
    return await serve(request, aio, lambda _: guarded if aio else run_sync(guarded))


async def _guard(
    visit: RequestState, view: Callable[[], Any], request: Any, names: tuple[str, ...], around_api: bool, aio: bool
) -> Any:
    if not await visit.admit(request, aio, names, required=True, around_api=around_api):
        return await visit.answer(request, aio)
    try:
        return await view() if aio else view()
    except REFUSALS as refused:
        return await answer_raised(visit, request, refused.decision, aio)
