import os

import pytest
from hypothesis import HealthCheck, settings

from ratelimits import testing
from tests.databases import MariaDB, Postgres
from tests.servers import Memcached, Redis

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _clean_counts(django_test_environment):
    testing.reset()


@pytest.fixture
def redis_server(tmp_path):
    with Redis(tmp_path) as server:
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
        from django.db import connections

        settings.DATABASES["default"].update(request.getfixturevalue(name).create())
        del connections["default"]
