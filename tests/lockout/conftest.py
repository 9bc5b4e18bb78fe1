from base64 import b64encode

import pytest

LOCKOUT = "ratelimits.lockout.LockoutBackend"
MODEL = "django.contrib.auth.backends.ModelBackend"


@pytest.fixture
def lockout(db, settings):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, MODEL]
    settings.SECRET_KEY = "long enough to sign a JWT without a warning"
    settings.ROOT_URLCONF = "tests.lockout.site"


@pytest.fixture
def alice(lockout, django_user_model):
    return django_user_model.objects.create_user("alice", "alice@example.com", "right", is_staff=True)


def basic_header(name, password):
    return {"Authorization": f"Basic {b64encode(f'{name}:{password}'.encode()).decode()}"}


def sign_in(client, password="wrong", name="alice", door="/token/", **options):
    if door.startswith("/basic/"):
        return client.get(door, headers=basic_header(name, password))
    return client.post(door, {"username": name, "password": password}, **options)


def fail(client, times=5, name="alice", door="/token/"):
    return [sign_in(client, "wrong", name, door).status_code for _ in range(times)]
