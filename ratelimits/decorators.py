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
from ratelimits.endpoints import decorated
from ratelimits.exceptions import REFUSALS
from ratelimits.throttling import PolicyThrottle, admit_to_api, roll_back_request
from ratelimits.visits import Visit, serve
from ratelimits.waiting import finish, off_loop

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
        _add_throttle(view)
        if isclass(view):
            view.dispatch = _wrap(view.dispatch, name)  # type: ignore[attr-defined]
            return view
        return _wrap(view, name)

    return decorate


def _add_throttle(view: Any) -> None:
    """Around a whole DRF view the token's user is not known yet, so the throttle must finish the job."""
    view_class = view if isclass(view) else getattr(view, "cls", None)
    options = getattr(view, "initkwargs", {})
    throttles = options.get("throttle_classes", getattr(view_class, "throttle_classes", None))
    if throttles is None or any(getattr(each, "enforces_policies", False) for each in throttles):
        return
    if isclass(view):
        view.throttle_classes = [*throttles, PolicyThrottle]  # type: ignore[attr-defined]
    else:  # An APIView is built from the first of these, a ViewSet from the second.
        for each in (getattr(view, "view_initkwargs", {}), options):
            each["throttle_classes"] = [*throttles, PolicyThrottle]


def _wrap(view: Any, name: str) -> Any:
    names = (*getattr(view, "ratelimit_policies", ()), name)

    if iscoroutinefunction(view):

        async def wrapper(*args: Any, **kwargs: Any) -> Any:
            return await _call(partial(view, *args, **kwargs), _request_in(args), names, True)

    else:

        def wrapper(*args: Any, **kwargs: Any) -> Any:  # type: ignore[misc]
            # The `dispatch` of an async class is a plain function that returns a coroutine.
            instance = getattr(getattr(view, "func", None), "__self__", args[0] if args else None)
            aio = isinstance(instance, View) and _is_async_class(cast(Hashable, type(instance)))
            work = _call(partial(view, *args, **kwargs), _request_in(args), names, aio)
            return work if aio else finish(work)

    wrapped: Any = wraps(view)(wrapper)
    wrapped.ratelimit_policies = names
    return wrapped


@cache
def _is_async_class(cls: Any) -> bool:
    return bool(cls.view_is_async)


def _request_in(args: tuple[Any, ...]) -> Any:
    for argument in args[:2]:
        if isinstance(argument, HttpRequest | Request):
            return argument
    raise TypeError("@ratelimit is for views, whose first argument is a request. Elsewhere, use charge().")


async def _call(view: Callable[[], Any], request: Any, names: tuple[str, ...], aio: bool) -> Any:
    if isinstance(request, Request) and (api_view := (request.parser_context or {}).get("view")):
        await off_loop(aio, admit_to_api, request, api_view, names, True)
        return await view() if aio else view()
    visit = Visit.of(request)
    guarded = _guard(visit, view, request, names, aio)
    if visit.owned:
        return await guarded
    return await serve(request, aio, lambda: guarded if aio else finish(guarded))


async def _guard(visit: Visit, view: Callable[[], Any], request: Any, names: tuple[str, ...], aio: bool) -> Any:
    if not await visit.admit(request, aio, names, required=True):
        return await visit.answer(request, aio)
    try:
        return await view() if aio else view()
    except REFUSALS as refused:
        roll_back_request()
        visit.take_over(refused.decision)
        return await visit.answer(request, aio)
