"""A site with django-tenants, wherever it keeps its users and our tables."""

import json

import pytest

from tests import settings as base
from tests.sites import Site
from tests.support.lockout import LOCKOUT, MODEL

pytestmark = pytest.mark.live
USERS = [app for app in base.INSTALLED_APPS if app != "ratelimits"]


def story(tmp_path, postgres, shared, tenant, tell="main", middleware="TenantMainMiddleware", **settings):
    shared = ["django_tenants", "tests.support.firms", *shared]
    site = Site(
        tmp_path,
        DATABASES={"default": postgres.create() | {"ENGINE": "django_tenants.postgresql_backend"}},
        DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
        SHARED_APPS=shared,
        TENANT_APPS=tenant,
        INSTALLED_APPS=list(dict.fromkeys(shared + tenant)),
        TENANT_MODEL="firms.Firm",
        TENANT_DOMAIN_MODEL="firms.Domain",
        MIDDLEWARE=[f"django_tenants.middleware.{middleware}", *base.MIDDLEWARE],
        USE_X_FORWARDED_HOST=True,
        AUTHENTICATION_BACKENDS=[LOCKOUT, MODEL],
        ROOT_URLCONF="tests.support.lockout_site",
        RATELIMITS={"KEYS": {"team": "tests.support.firms.story.team"}, "TRUSTED_PROXY_COUNT": 0, "LOCAL_PATH": None},
        **settings,
    )
    return json.loads(site.python(f"from tests.support.firms import story\nstory.{tell}()").splitlines()[-1])


@pytest.mark.parametrize(
    ("shared", "tenant", "redis"),
    [(True, False, False), (False, True, False), (True, True, False), (False, True, True)],
    ids=["shared", "in each tenant", "in both", "in each tenant, with Redis"],
)
def test_users_of_different_tenants_share_nothing(request, tmp_path, postgres, shared, tenant, redis):
    settings = {"CACHES": {"default": request.getfixturevalue("redis_server").cache}} if redis else {}
    apps = USERS + ["ratelimits"] * shared, USERS + ["ratelimits"] * tenant
    assert story(tmp_path, postgres, *apps, **settings) == {
        "another firm's success": [200, 423],
        "locked": [423, 200],
        "status in bolt": False,
        "tier": ["2", "4"],
        "budget": [200, 429, 200],
        "key": [200, 429, 200],
        "API key": [200, 429, 200],
        "API key's override": [200, 429],
        "peek in bolt": 2,
        "usage": [True, True],
        "override": ["9", "4"],
        "asgi": ["9", "4"],
        "admin": True,
        "named": True,
    }


@pytest.mark.parametrize("tenant", [["django.contrib.sessions"], ["ratelimits"]], ids=["shared", "in both"])
def test_a_user_in_the_shared_schema_is_one_user(tmp_path, postgres, tenant):
    seen = story(tmp_path, postgres, [*USERS, "ratelimits"], tenant)
    assert (seen["another firm's success"], seen["locked"], seen["status in bolt"]) == ([200, 401], [423, 423], True)
    assert (seen["tier"], seen["budget"]) == (["4", "4"], [200, 200, 429])


@pytest.mark.parametrize(("shared", "tenant"), [(True, False), (False, True), (True, True)])
def test_each_tenant_has_its_own_usage_records_and_grants(tmp_path, postgres, shared, tenant):
    apps = USERS + ["ratelimits"] * shared, USERS + ["ratelimits"] * tenant
    assert story(tmp_path, postgres, *apps, tell="quotas") == {
        firm: {
            "rows": [["team:red", str(used), str(100 + used)], ["team:#", str(used - 1), "100"]],
            "policy": [used - 1, used],
            "key": [used],
            "limit": 100 + used,
        }
        for firm, used in (("acme", 10), ("bolt", 20))
    }


def test_a_tenants_staff_see_no_other_tenants_rows_in_the_shared_tables(tmp_path, postgres):
    assert story(tmp_path, postgres, [*USERS, "ratelimits"], USERS, tell="admin_lists") == {
        "override/": ["192.0.2.1", "grant of acme", "key of acme", "team-of-acme", "user of acme"],
        "change/": ["grant of acme", "key of acme", "team-of-acme"],
        "signincounter/": ["1~acme"],
        "the policy's history": ["team-of-acme"],
        "by code": True,
        "by its URL": [302, 302, 404],
        "kept": True,
    }


def test_a_tenants_staff_see_no_other_tenants_refused_callers(tmp_path, postgres):
    assert story(tmp_path, postgres, [*USERS, "ratelimits"], USERS, tell="refused_callers") == {
        "acme": ["192.0.2.1", "team:team-of-acme", "user:ann"],
        "bolt": ["192.0.2.2", "team:team-of-bolt", "user:ann"],
        "bolt's address in acme": False,
        "under ASGI": ["user:ann"],
        "times": ["1", "2"],
        "keys and routes": [2, 2],
        "public": ["user:pk=1~acme", "user:pk=1~bolt"],
    }


def test_a_tenants_staff_can_name_only_their_own_callers(tmp_path, postgres):
    assert story(tmp_path, postgres, [*USERS, "ratelimits"], USERS, tell="admin_forms") == {
        "refused": 6,
        "added": 0,
        "with a tilde": [200, 200, 200, 429],
        "listed": [[200, ["~acme"]]] * 2,
        "deleting": [[200, []]] * 2,
    }


def test_a_shared_users_sign_ins_stay_in_their_tenant_and_go_with_the_user(tmp_path, postgres):
    seen = story(tmp_path, postgres, [*USERS, "ratelimits"], ["ratelimits"], tell="log_of_a_shared_user")
    assert seen == [[[3], [3]], [[], []]]


def test_a_route_leaves_out_the_tenants_subfolder(tmp_path, postgres):
    options = {"tell": "in_subfolders", "middleware": "TenantSubfolderMiddleware", "TENANT_SUBFOLDER_PREFIX": "firms"}
    assert story(tmp_path, postgres, [*USERS, "ratelimits"], USERS, **options) == {
        "a view": [200, 200, 429, 200],
        "unknown paths": [404, 404, 429, 404],
        "one tenant's path": [None, "7"],
    }
