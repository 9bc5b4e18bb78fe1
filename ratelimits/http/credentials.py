"""Learning whether a request's credentials were good, for policies that count ``bad_credentials``."""

from functools import wraps
from typing import Any

from django.contrib.auth.signals import user_logged_in, user_login_failed
from django.dispatch import receiver
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.permissions import SAFE_METHODS

from ratelimits.http.state import RequestState, current_request
from ratelimits.utils.aio import run_sync


@receiver(user_login_failed)
def _sign_in_failed(request: Any = None, **kwargs: Any) -> None:
    if request := current_request.get():
        RequestState.of(request).bad_credentials = True


@receiver(user_logged_in)
def _signed_in(**kwargs: Any) -> None:
    if request := current_request.get():
        run_sync(RequestState.of(request).credentials_accepted(False))


def watch(view_class: Any) -> None:
    """Wrap two methods of a DRF view that such a policy covers.

    DRF sends no signal when it accepts or rejects a credential, and once a site's exception handler has
    written the response, a wrong token cannot be told from a missing one.
    """
    if hasattr(view_class.handle_exception, "watches_credentials"):
        return
    authenticate, handle = view_class.perform_authentication, view_class.handle_exception

    @wraps(authenticate)
    def perform_authentication(self: Any, request: Any) -> None:
        authenticate(self, request)
        # An anonymous POST may still carry a password for the view to check.
        if "_user" in request.__dict__ and (request.successful_authenticator or request.method in SAFE_METHODS):
            run_sync(RequestState.of(request).credentials_accepted(False))

    @wraps(handle)
    def handle_exception(self: Any, exc: Exception) -> Any:
        if isinstance(exc, AuthenticationFailed):
            RequestState.of(self.request).bad_credentials = True
        return handle(self, exc)

    handle_exception.watches_credentials = True  # type: ignore[attr-defined]
    view_class.perform_authentication, view_class.handle_exception = perform_authentication, handle_exception
