from datetime import UTC, datetime
from importlib import import_module
from unittest.mock import patch

import pytest
from django.db import connection
from freezegun import freeze_time
from rest_framework.authtoken.models import Token

from ratelimits.utils.urlconf import decorated

MIDDLEWARE = "ratelimits.middleware.RateLimitMiddleware"
START = datetime(2030, 1, 1, 12, tzinfo=UTC)
T0 = int(START.timestamp())

# Decorators note their policies for the whole process. Other folders' tests would find ours missing.
with patch.dict(decorated):
    views = import_module("tests.requests.views")
    import_module("tests.requests.urls")
    import_module("tests.requests.live_site")


@pytest.fixture
def site(db, settings):
    """The in-process site. Its value is the list of paths whose view code has run."""
    settings.ROOT_URLCONF = "tests.requests.urls"
    settings.RATELIMITS = views.RATELIMITS
    views.ran.clear()
    return views.ran


@pytest.fixture
def configure(site, settings):
    def configure(**keys):
        settings.RATELIMITS = settings.RATELIMITS | keys

    return configure


@pytest.fixture
def no_middleware(settings):
    settings.MIDDLEWARE = [each for each in settings.MIDDLEWARE if each != MIDDLEWARE]


@pytest.fixture(params=["middleware", "no middleware"])
def with_or_without_middleware(request):
    if request.param == "no middleware":
        request.getfixturevalue("no_middleware")


@pytest.fixture
def atomic_requests(monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)


@pytest.fixture
def clock():
    with freeze_time(START, real_asyncio=True, ignore=["_pytest", "hypothesis", "playwright", "psycopg"]) as frozen:
        yield frozen


@pytest.fixture
def alice(django_user_model):
    return django_user_model.objects.create_user("alice", "alice@example.com", "right")


@pytest.fixture
def bob(django_user_model):
    return django_user_model.objects.create_user("bob", "bob@example.com", "right")


def token(user):
    """The arguments that make a request of the test client this user's."""
    return {"headers": {"Authorization": f"Token {Token.objects.get_or_create(user=user)[0].key}"}}


def left(response):
    """What the headers say remains, or None if nothing counted the request."""
    value = response.headers.get("X-RateLimit-Remaining")
    return value and int(value)
