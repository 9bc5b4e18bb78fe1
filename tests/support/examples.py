"""An example site inside the test process, and clients for it."""

from collections import Counter
from importlib import import_module

from django.contrib.auth.models import Group, User
from django.core.signals import request_finished
from django.db import close_old_connections
from django.test import Client
from rest_framework.authtoken.models import Token

from ratelimits.operations.policy_file import import_policies
from testproject.demo.catalogue import create_users, site_file

START = 1_900_000_800  # 2030-03-17 18:00:00 UTC, a full hour.


def install(name, settings):
    site = import_module(f"testproject.{name}.settings")
    for setting in ("DEMO_SITE", "ROOT_URLCONF", "AUTHENTICATION_BACKENDS"):
        if hasattr(site, setting):
            setattr(settings, setting, getattr(site, setting))
    settings.RATELIMITS = site.RATELIMITS | {"TRUSTED_PROXY_COUNT": 0}
    import_policies(site_file("policies.toml"))
    create_users()


class Caller(Client):
    """Sends ``"METHOD /path"`` with a user's token or session, or with no credential."""

    def __init__(self, user=None, address="192.0.2.1", session=False, headers=None):
        headers = dict(headers or {})
        if user and not session:
            headers["Authorization"] = f"Token {token(user)}"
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


def token(user):
    return Token.objects.get(user__username=user).key


def join(user, group):
    User.objects.get(username=user).groups.add(Group.objects.get(name=group))


def budget(response):
    """The limit and what is left of it, by the headers."""
    return int(response["X-RateLimit-Limit"]), int(response["X-RateLimit-Remaining"])


def wait(response):
    return int(response["Retry-After"])


def hang_up(*responses):
    """Close streams unread, and keep the test's database connection, which Django would close with them."""
    request_finished.disconnect(close_old_connections)
    try:
        for response in responses:
            response.close()
    finally:
        request_finished.connect(close_old_connections)
