"""Finding the views that take passwords and tokens, without importing the packages that they come from."""

import re
from collections.abc import Mapping

from ratelimits.operations.coverage import SESSION, credentials_read
from ratelimits.utils.urlconf import Endpoint

# By package. A site's subclass of one of these counts too.
_SIGN_IN = {
    "django": ("LoginView",),
    "rest_framework": ("ObtainAuthToken",),
    "rest_framework_simplejwt": ("TokenObtainPairView", "TokenObtainSlidingView"),
    "allauth": (
        *("LoginView", "RequestLoginCodeView", "ConfirmLoginCodeView", "LoginWebAuthnView", "ProviderTokenView"),
        *("AuthenticateView", "AuthenticateWebAuthnView"),  # Second factors.
        *("BaseReauthenticateView", "ReauthenticateView", "ReauthenticationAPIView"),
        *("TokenView", "DeviceAuthorizationView"),  # As an OpenID Connect provider.
    ),
    "dj_rest_auth": ("LoginView", "MFAVerifyView"),
    "oauth2_provider": ("TokenView", "DeviceUserCodeView"),
}
_RESET_OR_SIGN_UP = {
    "django": ("PasswordResetView", "PasswordResetConfirmView"),
    "allauth": (
        *("PasswordResetView", "PasswordResetFromKeyView", "ConfirmPasswordResetCodeView", "CompletePasswordResetView"),
        *("RequestPasswordResetView", "ResetPasswordView"),
        *("SignupView", "SignupWebAuthnView", "ProviderSignupView"),
    ),
    "dj_rest_auth": ("PasswordResetView", "PasswordResetConfirmView", "RegisterView", "ResendEmailVerificationView"),
}
_TOKENS = {"rest_framework_simplejwt": ("TokenViewBase",)}
# For the admin's view and a site's own: the URL's name or the last segment of its path, without - and _.
_SIGN_IN_WORDS = ("login", "signin", "2fa", "twofactor", "otp", "verifyotp")
_RESET_OR_SIGN_UP_WORDS = ("passwordreset", "passwordresetconfirm", "resetpassword", "forgotpassword", "signup")
_REGISTER = re.compile(r"(/api|.*/(auth|accounts?|users?))?/register")  # Elsewhere it may register anything.


def _is_one_of(endpoint: Endpoint, views: Mapping[str, tuple[str, ...]]) -> bool:
    bases = getattr(endpoint.view_class, "__mro__", ())
    return any(base.__name__ in views.get(base.__module__.partition(".")[0], ()) for base in bases)


def _is_called(endpoint: Endpoint, words: tuple[str, ...]) -> bool:
    names = (endpoint.path.rpartition("/")[2], endpoint.chain[-1].name or "")
    takes_post = "POST" in endpoint.methods or not endpoint.methods
    return takes_post and any(name.lower().replace("-", "").replace("_", "") in words for name in names)


def signs_in(endpoint: Endpoint) -> bool:
    return _is_one_of(endpoint, _SIGN_IN) or _is_called(endpoint, _SIGN_IN_WORDS)


def resets_or_signs_up(endpoint: Endpoint) -> bool:
    words = (*_RESET_OR_SIGN_UP_WORDS, "register") if _REGISTER.fullmatch(endpoint.path) else _RESET_OR_SIGN_UP_WORDS
    return _is_one_of(endpoint, _RESET_OR_SIGN_UP) or _is_called(endpoint, words)


def takes_tokens(endpoint: Endpoint) -> bool:
    """Whether a caller can try a token or a password on this view of DRF or Django Ninja."""
    read = {credential for method in endpoint.methods or ["GET"] for credential in credentials_read(endpoint, method)}
    return _is_one_of(endpoint, _TOKENS) or bool(read - {SESSION})
