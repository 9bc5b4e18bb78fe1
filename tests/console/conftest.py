import pytest
from django.test import Client
from rest_framework.authtoken.models import Token

from ratelimits import stores
from ratelimits.conf import get_conf
from ratelimits.stores.config import shared_store


@pytest.fixture
def site(db, settings):
    settings.ROOT_URLCONF = "tests.console.urls"
    settings.RATELIMITS = {"KEYS": {"team": "tests.console.urls.team"}}


@pytest.fixture
def alice(site, django_user_model):
    """A client with the token of alice, who is in the team acme."""
    user = django_user_model.objects.create_user("alice", "alice@example.com", "right", last_name="acme")
    client = Client(headers={"Authorization": f"Token {Token.objects.create(user=user).key}"})
    client.user = user
    return client


@pytest.fixture
def count_in(site, settings):
    """Count in a real server, with memory standing in for it."""

    def use(server):
        settings.CACHES = {"default": server.cache}
        settings.RATELIMITS = {**settings.RATELIMITS, "TIMEOUT": 5}
        stores.use_store(stores.guard(shared_store(get_conf()), stores.get_store()))

    yield use
    stores.use_store(None)
