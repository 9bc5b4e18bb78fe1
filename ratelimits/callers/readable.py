"""Telling which of a caller's key values are names, which operators may see, and which may be secrets."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, unquote

from django.contrib.auth import SESSION_KEY
from django.utils.functional import SimpleLazyObject
from rest_framework.permissions import SAFE_METHODS

from ratelimits.callers import credentials
from ratelimits.callers.caller import FIELD_PARTS, Caller
from ratelimits.core.subjects import Subject
from ratelimits.utils.internals import parsed_bodies

names_a_secret = re.compile(
    "api|auth|code|cookie|credential|invit|key|nonce|otp|pass|secret|session|signature|token", re.IGNORECASE
).search


def readable_values(caller: Caller) -> Iterator[tuple[str, str]]:
    """Those of the caller's fingerprints that stand for no secret, each with its value."""
    for fingerprint, part, value in caller.values:
        if part == "route" or _is_readable(caller, part, caller.value_of(fingerprint) or ""):
            yield fingerprint, value
    key_name = credentials.public_name(caller.auth)
    if key_name and (key := caller.idents.get("api_key")):
        yield key, key_name


def _is_readable(caller: Caller, part: str, value: str) -> bool:
    """Whether the value of a KEYS function or of a URL's argument is a name, such as a team's, and no credential."""
    # An operator must be able to type it, and a value that starts with "#" would be taken for a fingerprint.
    if not value.isprintable() or value != value.strip() or value[:1] in "#":
        return False
    if part in caller.rules.conf.readable_keys:
        return True
    if part.startswith(FIELD_PARTS) or names_a_secret(part) or Subject(part, value).may_be_secret:
        return False
    request = caller.http or caller.current_request
    if request is None:
        return True
    if not _is_authenticated(caller, request):
        # People type passwords in place of names, and the URL may be all that lets this caller in.
        may_be_signing_in = request.method not in SAFE_METHODS or "HTTP_AUTHORIZATION" in request.META
        is_in_url = part.startswith("url:") or _holds(unquote(request.get_full_path()), value)
        if may_be_signing_in or is_in_url:
            return False
    return not _was_sent_as_secret(caller.request or request, value)


def _is_authenticated(caller: Caller, request: Any) -> bool:
    """As far as can be told without a query."""
    if caller.user_pk is not None or caller.auth or vars(request).get("auth"):
        return True
    user = getattr(request, "user", None)
    if type(user) is not SimpleLazyObject:
        return bool(user and user.is_authenticated)
    with suppress(Exception):  # There are no sessions, or their backend is down.
        return bool(request.session.accessed) and SESSION_KEY in request.session
    return False


def _was_sent_as_secret(request: Any, value: str) -> bool:
    """Whether a header, URL argument or field with a name such as "token" has this value."""
    sources = [request.META, getattr(request.resolver_match, "kwargs", None), *parsed_bodies(request)]
    sent = [pair for source in sources if isinstance(source, Mapping) for pair in source.items()]
    sent += parse_qsl(request.META.get("QUERY_STRING", ""))
    return any(isinstance(text, str) and _holds(text, value) and names_a_secret(str(name)) for name, text in sent)


def _holds(text: str, value: str) -> bool:
    """Whether the value is the whole text or one of its words, in any case."""
    text = text.lower()
    value = value.lower()
    return value in text and value in (text, *re.split(r"[\s;=&?/]", text))
