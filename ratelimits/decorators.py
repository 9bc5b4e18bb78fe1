"""The entry point for one view."""

from collections.abc import Callable
from functools import cache, partial, wraps
from inspect import isasyncgenfunction, isclass, isfunction, unwrap
from typing import Any, TypeVar

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest
from django.views import View
from rest_framework.request import Request

from ratelimits.contrib import drf
from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.policies import parse_name
from ratelimits.core.rates import parse_rates
from ratelimits.exceptions import REFUSALS
from ratelimits.http import flow
from ratelimits.http.state import ADDRESS_CHECKED, state_of
from ratelimits.utils.urlconf import decorated, decorated_functions
from ratelimits.utils.wrappers import operation_function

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
        if not isclass(view):
            return _wrap(view, name)
        if not hasattr(view, "dispatch"):
            raise ImproperlyConfigured(
                f"@ratelimit({quote(policy)}) cannot limit the class {view.__qualname__}, which has no dispatch(). "
                "Put it on each method, or give the policy a route."
            )
        view.dispatch = _wrap(view.dispatch, name)  # type: ignore[attr-defined]
        return view

    return decorate


def _wrap(view: Any, name: str) -> Any:
    names = (*getattr(view, "ratelimit_policies", ()), name)

    if isfunction(innermost := unwrap(view)):
        decorated_functions.setdefault(innermost, set()).add(name)
    if function := operation_function(view):  # We are above `@api.get`, so Ninja will never call our wrapper.
        function.ratelimit_policies = names

    is_dispatch = getattr(view, "__name__", "") == "dispatch"
    if isasyncgenfunction(view):  # Only Ninja serves these, and its adapter checks the names.
        view.ratelimit_policies = names
        return view

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        request, call = _request_in(args, kwargs), partial(view, *args, **kwargs)
        if isinstance(request, Request):
            await sync_to_async(_check_in_api)(request, names)
            return await call()
        return await flow.aserve(request, partial(_acall, call, names, authenticated=not _is_api(view, args, request)))

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # The `dispatch` of an async class is a plain function that returns a coroutine.
        if is_dispatch and _is_async(_instance(view, args).__class__):
            return async_wrapper(*args, **kwargs)
        request, call = _request_in(args, kwargs), partial(view, *args, **kwargs)
        if isinstance(request, Request):
            _check_in_api(request, names)
            return call()
        return flow.serve(request, partial(_call, call, names, authenticated=not _is_api(view, args, request)))

    wrapped: Any = wraps(view)(async_wrapper if iscoroutinefunction(view) else wrapper)
    wrapped.ratelimit_policies = names
    return wrapped


def _call(view: Callable[[], Any], names: flow.Names, request: HttpRequest, *, authenticated: bool) -> Any:
    state = state_of(request)
    if not flow.check(state, request, authenticated=authenticated, required=names):
        return flow.refuse(state, request)
    try:
        return view()
    except REFUSALS as refused:
        return flow.answer_raised(state, request, refused)


async def _acall(view: Callable[[], Any], names: flow.Names, request: HttpRequest, *, authenticated: bool) -> Any:
    state = state_of(request)
    if not await flow.acheck(state, request, authenticated=authenticated, required=names):
        return await flow.arefuse(state, request)
    try:
        return await view()
    except REFUSALS as refused:
        return await sync_to_async(flow.answer_raised)(state, request, refused)


def _check_in_api(request: Request, names: flow.Names) -> None:
    drf.require(request, (request.parser_context or {}).get("view"), names)


def _request_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for argument in (*args[:2], kwargs.get("request")):
        if isinstance(argument, HttpRequest | Request):
            return argument
    # A method of a django-ninja-extra controller need not take the request, which it finds in `self.context`.
    context = getattr(args[0], "context", None) if args else None
    if request := getattr(context, "request", None):
        return request
    raise TypeError("@ratelimit is for views, whose first argument is a request. Elsewhere, use charge().")


def _instance(view: Any, args: tuple[Any, ...]) -> Any:
    """The view whose method is being called, if any. ``method_decorator`` binds it before we see the call."""
    return getattr(getattr(view, "func", None), "__self__", args[0] if args else None)


def _is_api(view: Any, args: tuple[Any, ...], request: HttpRequest) -> bool:
    """Around a whole API view the token's user is not known yet, so the adapter finishes the check further in."""
    drf.install()
    if drf.is_view(instance := _instance(view, args)):
        drf.watch(instance)  # It was made before this decorator ran.
        return True
    return state_of(request).checked == ADDRESS_CHECKED or drf.is_view(view)


@cache
def _is_async(view_class: Any) -> bool:
    return issubclass(view_class, View) and view_class.view_is_async
