"""All that we do to Django Ninja, which authenticates inside the view and catches whatever that raises."""

import asyncio
import inspect
from copy import copy
from functools import partial, wraps
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.contrib.auth.models import AnonymousUser
from django.http import HttpRequest, HttpResponse
from ninja import NinjaAPI, Router
from ninja.openapi.schema import OpenAPISchema
from ninja.operation import AsyncOperation, Operation
from ninja.security import HttpBearer
from ninja.security.apikey import APIKeyBase
from ninja.signature import details as signatures
from ninja.utils import is_async_callable

from ratelimits.contrib.openapi import document
from ratelimits.exceptions import REFUSALS
from ratelimits.http import credentials, flow
from ratelimits.http.state import IDENTITY_CHECKED, RequestState, state_of
from ratelimits.utils.urlconf import all_endpoints
from ratelimits.utils.wrappers import operation_function


def install() -> None:
    _wrap_run(Operation)
    Operation.__init_subclass__ = classmethod(_wrap_run)  # type: ignore[method-assign,assignment]
    for owner, name, wrapper in (
        (Operation, "__init__", _init),
        (Operation, "_run_checks", _run_checks),
        (AsyncOperation, "_run_checks", _arun_checks),
        (NinjaAPI, "on_exception", _on_exception),
        (OpenAPISchema, "operation_details", _operation_details),
        (signatures, "get_typed_signature", _get_typed_signature),
        (Router, "add_decorator", _add_decorator),  # Older versions have none, and need none.
    ):
        if method := getattr(owner, name, None):  # A system check reports what is missing.
            setattr(owner, name, wraps(method)(wrapper(method)))


def _wrap_run(cls: Any) -> None:
    """A subclass may have a ``run`` of its own that never calls Ninja's, as django-ninja-extra's have."""
    if run := vars(cls).get("run"):
        wrapper = _arun if inspect.iscoroutinefunction(run) else _run
        cls.run = wraps(run)(wrapper(run))
    for subclass in cls.__subclasses__():
        _wrap_run(subclass)


def _init(init: Any) -> Any:
    """Leave the operation on its function for a ``@ratelimit`` above it. django-ninja-extra does not, unlike Ninja."""

    def wrapper(operation: Operation, *args: Any, **kwargs: Any) -> None:
        init(operation, *args, **kwargs)
        if inspect.isfunction(operation.view_func):
            vars(operation.view_func)["_ratelimits_operation"] = operation

    return wrapper


def _names(operation: Operation) -> flow.Names:
    return getattr(operation.view_func, "ratelimit_policies", ())


def _add_decorator(add_decorator: Any) -> Any:
    """A router's ``ratelimit`` must not mark the function as one above ``@api.get`` does: others may serve it too."""

    def wrapper(router: Router, decorator: Any, *args: Any, **kwargs: Any) -> Any:
        def decorate(view: Any) -> Any:
            function = operation_function(view)
            own_names = getattr(function, "ratelimit_policies", ())
            decorated = decorator(view)
            if function and decorated is not view:
                function.ratelimit_policies = own_names
            return decorated

        return add_decorator(router, decorate, *args, **kwargs)

    return wrapper


def _get_typed_signature(get_typed_signature: Any) -> Any:
    """Ninja looks up string annotations in the function's globals, which must be the site's and not our decorator's."""

    def is_the_sites(view: Any) -> bool:
        return getattr(view, "__globals__", {}).get("__name__") != "ratelimits.decorators"

    return lambda view: get_typed_signature(inspect.unwrap(view, stop=is_the_sites))


def _run(run: Any) -> Any:
    """An operation returns data, so its ``@ratelimit`` needs the response from here to put the headers on."""

    def wrapper(operation: Operation, /, request: HttpRequest, **kwargs: Any) -> Any:
        get_response = partial(run, operation, **kwargs)
        return flow.serve(request, get_response) if _names(operation) else get_response(request)

    return wrapper


def _arun(run: Any) -> Any:
    async def wrapper(operation: Operation, /, request: HttpRequest, **kwargs: Any) -> Any:
        get_response = partial(run, operation, **kwargs)
        return await (flow.aserve(request, get_response) if _names(operation) else get_response(request))

    return wrapper


def _run_checks(run_checks: Any) -> Any:
    def wrapper(operation: Operation, request: HttpRequest) -> Any:
        if not (state := state_of(request)).will_close:
            return run_checks(operation, request)
        flow.enter_api(state, request)
        error = run_checks(_noting_secrets(operation, request), request)
        if state.match.counts_credentials:
            _note_verdict(state, request)
        if error or flow.check(state, request, authenticated=True, required=_names(operation)):
            return error
        return flow.refuse(state, request)

    return wrapper


def _arun_checks(run_checks: Any) -> Any:
    async def wrapper(operation: Operation, request: HttpRequest) -> Any:
        if not (state := state_of(request)).will_close:
            return await run_checks(operation, request)
        if state.checked == IDENTITY_CHECKED:
            await sync_to_async(flow.enter_api)(state, request)
        state.api_request = request
        error = await run_checks(_noting_secrets(operation, request), request)
        if state.match.counts_credentials:
            await sync_to_async(_note_verdict)(state, request)
        if error or await flow.acheck(state, request, authenticated=True, required=_names(operation)):
            return error
        return await flow.arefuse(state, request)

    return wrapper


def _noting_secrets(operation: Operation, request: Any) -> Operation:
    """An ``auth`` that answers only True leaves the key itself to tell its callers apart. Note the one that it saw."""
    if len(callbacks := operation.auth_callbacks) > 1:
        operation = copy(operation)
        operation.auth_callbacks = [_Noting(callback) for callback in callbacks]
    elif callbacks:
        _note_secret(callbacks[0], request)
    return operation


class _Noting:
    def __init__(self, callback: Any) -> None:
        self._callback = callback
        self.is_async = getattr(callback, "is_async", False) or is_async_callable(callback)

    def __call__(self, request: HttpRequest) -> Any:
        # Ninja stops at the first that accepts, so the last note is the right one.
        _note_secret(self._callback, request)
        return self._callback(request)


def _note_secret(callback: Any, request: Any) -> None:
    secret = None
    if isinstance(callback, HttpBearer):
        secret = request.headers.get(callback.header, "").partition(" ")[2]
    elif isinstance(callback, APIKeyBase) and callback.param_name != settings.SESSION_COOKIE_NAME:
        source = {"query": "GET", "cookie": "COOKIES"}.get(getattr(callback, "openapi_in", ""), "headers")
        secret = getattr(request, source).get(callback.param_name)
    request.ratelimits_credential = secret or None
    scheme = getattr(callback, "openapi_scheme", "")  # Such as Basic and OAuth, whose secrets are not keys.
    if secret or (scheme and request.META.get("HTTP_AUTHORIZATION", "").strip().lower() not in ("", scheme)):
        request.ratelimits_sent_secrets = [secret]


def _note_verdict(state: RequestState, request: Any) -> None:
    if (auth := getattr(request, "auth", None)) and not isinstance(auth, AnonymousUser):
        credentials.accepted(state)
    elif getattr(request, "ratelimits_sent_secrets", None) and not (state.wrong_guesses or state.refusal):
        credentials.rejected(state, token=credentials.all_that_was_sent(request))


def _on_exception(on_exception: Any) -> Any:
    """Answer a refusal before ``DEBUG``'s traceback or the site's catch-all handler can."""

    def wrapper(api: NinjaAPI, request: HttpRequest, error: Exception) -> Any:
        if not isinstance(error, REFUSALS):
            return on_exception(api, request, error)
        if (state := state_of(request)).will_close and _is_on_event_loop():
            state.add(error.decision)
            return HttpResponse(status=error.status_code)  # `aclose` renders the refusal in its place, on a thread.
        response = flow.answer_raised(state, request, error)
        return response if state.will_close else flow.close(state, request, response)

    return wrapper


def _is_on_event_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _operation_details(operation_details: Any) -> Any:
    def wrapper(schema: Any, operation: Any) -> Any:
        details = operation_details(schema, operation)
        if "ratelimits_endpoints" not in vars(schema):
            schema.ratelimits_endpoints = {op: each for each in all_endpoints() for op in each.operations.values()}
        if endpoint := schema.ratelimits_endpoints.get(operation):
            document(details["responses"], endpoint, operation.methods[0], 429, lambda name, shape: shape)
        return details

    return wrapper
