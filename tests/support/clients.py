"""Sending requests in this process, and reading the responses."""

import re
import secrets
from collections import Counter
from datetime import UTC, datetime
from html import unescape
from unittest.mock import patch

from django.contrib.auth.models import User
from django.db import connections
from django.test import Client
from django.urls import reverse
from rest_framework.authtoken.models import Token

MIDDLEWARE = "ratelimits.middleware.RateLimitMiddleware"
START = datetime(2030, 1, 1, 12, tzinfo=UTC)
T0 = int(START.timestamp())


def token(user):
    """The arguments that make a request of the test client this user's."""
    return {"headers": {"Authorization": f"Token {Token.objects.get_or_create(user=user)[0].key}"}}


def wrong_token(scheme="Token"):
    """Another one each time, since repeating a rejected token is no new guess."""
    return {"headers": {"Authorization": f"{scheme} {secrets.token_hex(8)}"}}


def left(response):
    """What the headers say remains, or None if nothing counted the request."""
    value = response.headers.get("X-RateLimit-Remaining")
    return value and int(value)


class Caller(Client):
    """Sends ``"METHOD /path"`` with a user's token or session, or with no credential."""

    def __init__(self, user=None, address="192.0.2.1", session=False, headers=None):
        headers = dict(headers or {})
        if user and not session:
            headers["Authorization"] = f"Token {token_of(user)}"
        super().__init__(REMOTE_ADDR=address, headers=headers)
        if session:
            self.force_login(User.objects.get(username=user))

    def send(self, request, body=None, **options):
        method, path = request.split()
        return getattr(self, method.lower())(path, body, content_type="application/json", **options)

    def repeat(self, times, request, body=None, **options):
        """How many of each status came back."""
        return Counter(self.send(request, body, **options).status_code for _ in range(times))

    def drain(self, amount, request, body=None, status=200):
        """Check that exactly ``amount`` pass, and return the refusal that follows."""
        assert self.repeat(amount, request, body) == {status: amount}
        refusal = self.send(request, body)
        assert refusal.status_code == 429
        return refusal


def budget(response):
    """The limit and what is left of it, by the headers."""
    return int(response["X-RateLimit-Limit"]), int(response["X-RateLimit-Remaining"])


def wait(response):
    return int(response["Retry-After"])


def hang_up(*responses):
    """Close streams unread, and keep the test's database connection, which Django would close with them."""
    with patch.object(connections["default"], "close_if_unusable_or_obsolete"):
        for response in responses:
            response.close()


def token_of(username):
    return Token.objects.get(user__username=username).key


def asked(response):
    """The effects that an admin page asks the operator to confirm."""
    return [unescape(each) for each in re.findall('class="ratelimits-effect">(.*?)</p>', response.text)]


def confirmation(response):
    """What a ticked "This is what I mean" adds to the form's data."""
    return dict(re.findall('name="(_confirmed)" value="([^"]+)"', response.text))


def save_anyway(client, path, data):
    """Post an admin form, and confirm it if the page asks."""
    response = client.post(path, data, follow=True)
    return client.post(path, data | confirmation(response), follow=True) if asked(response) else response


def url(name):
    """Of one of our pages in the admin."""
    return reverse(f"admin:ratelimits_{name}")
