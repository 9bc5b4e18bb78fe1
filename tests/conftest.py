import gc
import os
from collections import Counter
from contextlib import ExitStack
from weakref import WeakSet

import pytest
from django.contrib.auth.models import Permission
from django.core.cache import cache
from django.db import connection, connections
from django.db.backends.signals import connection_created
from django.test import Client
from freezegun import freeze_time
from hypothesis import HealthCheck, find, strategies
from hypothesis import settings as hypothesis_settings
from playwright.sync_api import expect, sync_playwright
from rest_framework.throttling import SimpleRateThrottle
from rest_framework.views import APIView

from ratelimits import testing
from tests import servers
from tests.databases import MariaDB, Postgres
from tests.selection import mark_slow
from tests.servers import Memcached, Redis, program
from tests.sites import Site
from tests.support import internals, views
from tests.support.clients import MIDDLEWARE, START, token
from tests.support.lockout import LOCKOUT, MODEL
from tests.support.stores import database_alias

hypothesis_settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
hypothesis_settings.load_profile("seeded")
Site.forks = True

CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    # These are a third of its work: an address bar that nobody sees, and renderers that are built anew.
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,RenderDocument,SpareRendererForSitePerProcess,"
    # That switch replaces Playwright's own, so this repeats the features that matter from its list.
    "AvoidUnnecessaryBeforeUnloadCheckSync,AvoidCorsURLLoaderRestartOnRedirect,DestroyProfileOnBrowserClose,"
    "PaintHolding,HttpsUpgrades,HttpsFirstBalancedModeAutoEnable,LensOverlay,MediaRouter,OptimizationHints,"
    "NetworkTimeServiceQuerying,AimEnabled,PreconnectToSearch",
]


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    mark_slow(items)
    yield  # Here pytest applies -m.
    # Start with the files that have the most live tests, then the most tests, so that the last ones are short.
    live = Counter(item.path for item in items if item.get_closest_marker("live"))
    total = Counter(item.path for item in items)
    items.sort(key=lambda item: (-live[item.path], -total[item.path]))


def pytest_collection_finish():
    # At its first run Hypothesis looks for what refers to its random generator, and would not see a frozen object.
    find(strategies.none(), lambda value: True)
    gc.freeze()  # Or each full collection walks all the imported modules and collected tests again.
    gc.set_threshold(20_000)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    servers.only_redis = not item.get_closest_marker("slow") and not os.environ.get("TEST_DATABASE")


@pytest.fixture(autouse=True)
def _start_clean(django_test_environment):
    testing.reset()
    internals.forget_decorated_policies()


@pytest.fixture
def clock():
    with freeze_time(START, real_asyncio=True, ignore=["_pytest", "hypothesis", "playwright", "psycopg"]) as frozen:
        yield frozen


# Servers


@pytest.fixture
def redis_server(tmp_path):
    with Redis(tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def module_redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def memcached(tmp_path):
    with Memcached(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    with MariaDB() as server:
        yield server


@pytest.fixture(scope="session")
def django_db_modify_db_settings(request, django_db_modify_db_settings_parallel_suffix):
    """``TEST_DATABASE=postgres`` or ``mariadb`` runs the in-process tests on that server."""
    if name := os.environ.get("TEST_DATABASE"):
        from django.conf import settings

        settings.DATABASES["default"].update(request.getfixturevalue(name).create())
        del connections["default"]


@pytest.fixture(scope="session")
def django_db_setup(django_db_setup):
    """Close the connections that other threads have opened: PostgreSQL drops no database that is in use."""
    main, opened = connections["default"], WeakSet()

    def note(connection, **kwargs):
        if connection.alias == "default" and connection is not main:
            opened.add(connection)

    connection_created.connect(note)
    yield
    for each in list(opened):
        each.inc_thread_sharing()
        each.close()


@pytest.fixture(scope="module")
def chromium():
    """Not for the whole session: while Playwright's event loop runs, Django refuses queries on this thread."""
    options = {"executable_path": program("chromium"), "args": CHROMIUM_ARGUMENTS}
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright, playwright.chromium.launch(**options) as browser:
        yield browser


# Sites in this process


@pytest.fixture
def site(db, settings):
    """Every kind of view. The value is the list of paths whose view code has run."""
    settings.ROOT_URLCONF = "tests.support.urls"
    settings.RATELIMITS = views.RATELIMITS
    views.ran.clear()
    return views.ran


@pytest.fixture
def console_site(db, settings):
    settings.ROOT_URLCONF = "tests.support.console_site"
    settings.RATELIMITS = {"KEYS": {"team": "tests.support.console_site.team"}}


@pytest.fixture
def policy_site(settings):
    settings.ROOT_URLCONF = "tests.support.policy_site"
    settings.RATELIMITS = {
        "KEYS": {"team": "tests.support.policy_site.team"},
        "COSTS": {"names": "tests.support.policy_site.names"},
    }


@pytest.fixture
def lockout_site(settings, alice):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, MODEL]
    settings.ROOT_URLCONF = "tests.support.lockout_site"
    alice.is_staff = True
    alice.save()


# Changes to a site


@pytest.fixture
def configure(site, settings):
    def configure(**keys):
        settings.RATELIMITS = settings.RATELIMITS | keys

    return configure


@pytest.fixture
def count_in(settings):
    """Count in a real server, with memory as the fallback."""

    def use(server):
        settings.CACHES = {"default": server.cache}
        settings.RATELIMITS = getattr(settings, "RATELIMITS", {}) | {"TIMEOUT": 5}
        internals.use_configured_store()

    yield use
    testing.reset()


@pytest.fixture(params=["file", "redis_server", "memcached", "postgres", "mariadb", "durable"])
def each_store(request, settings, tmp_path, django_db_blocker):
    """Count in each kind of store. ``durable`` is Redis, with the local file for durable policies."""
    name = request.param
    settings.RATELIMITS = getattr(settings, "RATELIMITS", {}) | {"TIMEOUT": 20}
    with ExitStack() as stack:
        if name in ("postgres", "mariadb"):
            database = database_alias(request.getfixturevalue(name).create(), django_db_blocker)
            internals.use_database_store(stack.enter_context(database))
        elif name == "file":
            internals.use_file_store(tmp_path / "counts")
        else:
            settings.CACHES = {"default": request.getfixturevalue(name.replace("durable", "redis_server")).cache}
            internals.use_configured_store()
        yield name
        testing.reset()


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


@pytest.fixture(params=["autocommit", "atomic"])
def with_or_without_atomic_requests(request):
    if request.param == "atomic":
        request.getfixturevalue("atomic_requests")


@pytest.fixture
def drf(settings, monkeypatch):
    """Sets DRF's throttle settings, and the class attributes that DRF copies from them at import."""

    def configure(classes, rates, **others):
        monkeypatch.setattr(APIView, "throttle_classes", classes)
        monkeypatch.setattr(SimpleRateThrottle, "THROTTLE_RATES", rates)
        for cls in classes:  # The setting takes only dotted paths.
            monkeypatch.setitem(globals(), cls.__name__, cls)
        paths = [f"{__name__}.{cls.__name__}" for cls in classes]
        ours = {"DEFAULT_THROTTLE_CLASSES": paths, "DEFAULT_THROTTLE_RATES": rates}
        settings.REST_FRAMEWORK = settings.REST_FRAMEWORK | ours | others
        cache.clear()

    return configure


# Users


@pytest.fixture
def alice(django_user_model):
    return django_user_model.objects.create_user("alice", "alice@example.com", "right")


@pytest.fixture
def bob(django_user_model):
    return django_user_model.objects.create_user("bob", "bob@example.com", "right")


@pytest.fixture
def alice_client(alice):
    """Sends alice's token. On the console's site she is in the team acme."""
    alice.last_name = "acme"
    alice.save()
    client = Client(**token(alice))
    client.user = alice
    return client


@pytest.fixture
def staff(client, django_user_model):
    """Signs the client in as a staff user who has exactly these permissions."""

    def sign_in(*permissions):
        user = django_user_model.objects.get_or_create(username="sam", is_staff=True)[0]
        user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
        client.force_login(user)
        return client

    return sign_in
