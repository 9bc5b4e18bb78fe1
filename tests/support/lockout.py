"""Signing in to the lockout's site."""

import time
from base64 import b64encode

from ratelimits.models import SignInCounter

LOCKOUT = "ratelimits.lockout.LockoutBackend"
MODEL = "django.contrib.auth.backends.ModelBackend"


def basic_header(name, password):
    return {"Authorization": f"Basic {b64encode(f'{name}:{password}'.encode()).decode()}"}


def sign_in(client, password="wrong", name="alice", path="/token/", **options):
    if path.startswith("/basic/"):
        return client.get(path, headers=basic_header(name, password))
    return client.post(path, {"username": name, "password": password}, **options)


def fail(client, times=5, name="alice", path="/token/"):
    return [sign_in(client, "wrong", name, path).status_code for _ in range(times)]


def invent_names(count, failures=1):
    """Counters of names that match no account, as a flood would leave them just now."""
    fields = {"failures": failures, "last_attempt_ms": int(time.time() * 1000)}
    SignInCounter.objects.bulk_create(SignInCounter(account=f"name:{n}", **fields) for n in range(count))
