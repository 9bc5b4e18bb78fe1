import re
from io import StringIO

import pytest
from django.contrib import admin
from django.core.management import CommandError, call_command
from django.core.management.base import SystemCheckError
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import path
from django.urls.converters import StringConverter
from rest_framework.throttling import ScopedRateThrottle

import ratelimits.admin
from ratelimits import ratelimit
from ratelimits.models import Limit, LockoutRule, Override, Policy, Tier
from ratelimits.responses import Responder
from tests import settings as base
from tests.helpers import make_policy
from tests.sites import Site
from tests.support.commands import command, import_policies
from tests.support.policy_site import Report, page
from tests.support.urlconfs import urlconf

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("policy_site")]
WITHOUT_OURS = base.MIDDLEWARE[:-1]


class Vague(Responder):
    reset_format = "soon"


@pytest.fixture(autouse=True)
def serve(settings, policy_site):
    def serve(*patterns):
        settings.ROOT_URLCONF = urlconf(*patterns)

    serve(path("page", page), path("vps/<int:vps_id>", page))
    return serve


def found():
    try:
        report = command("check")
    except CommandError as error:
        report = str(error)
    return dict(re.findall(r"^ratelimits\.(\w+): (.*)", report, re.MULTILINE))


def cache(backend, **more):
    caches = {"default": {"BACKEND": backend, "LOCATION": "/unused", **more}}
    return {"CACHES": caches, "RATELIMITS": {"CACHE": "default"}}


@pytest.mark.parametrize("subcommand", ["check", "status"])
def test_a_table_is_inspected_once(subcommand):
    with CaptureQueriesContext(connection) as queries:
        command(subcommand)
    assert sum(bool(re.search(r"ratelimits_tier\W* WHERE 1 = 0", query["sql"])) for query in queries) == 1


def test_an_admin_site_without_our_pages_is_told_how_to_get_them(serve):
    own = admin.AdminSite(name="own")
    too_early = path("own/", own.urls)
    ratelimits.admin.register(own)
    serve(too_early)
    assert "The admin at /own has no pages" in found()["W040"]
    assert "ratelimits.admin.register(site)" in command("check")
    serve(path("own/", own.urls), path("customers/", admin.AdminSite(name="customers").urls))
    assert not found()


def test_a_new_site_has_nothing_to_report():
    call_command("check", "--fail-level", "WARNING", "--database", "default")
    assert command("check", "--strict") == "No problems found.\n"


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({"RATELIMITS": {"TIMEOUTS": 1}}, "E001", "Did you mean TIMEOUT?"),
        ({"RATELIMITS": {"TRUSTED_PROXY_COUNT": "1"}}, "E001", "a whole number"),
        ({"RATELIMITS": {"KEYS": {"team": "no.such"}}}, "E001", "cannot be imported"),
        ({"RATELIMITS": {"RESPONDERS": {"/**": "tests.support.policy_site.page"}}}, "E002", "not a subclass"),
        ({"RATELIMITS": {"RESPONDERS": {"/**": f"{__name__}.Vague"}}}, "E002", "'soon'"),
        ({"MIDDLEWARE": [base.MIDDLEWARE[-1], *WITHOUT_OURS]}, "E004", "comes before"),
        (cache("django.core.cache.backends.dummy.DummyCache"), "E005", "not atomic"),
        (cache("django.core.cache.backends.filebased.FileBasedCache"), "E005", "not atomic"),
        (
            cache("django_redis.cache.RedisCache", OPTIONS={"CLIENT_CLASS": "django_redis.client.ShardClient"}),
            "E006",
            "ShardClient",
        ),
        (cache("django.core.cache.backends.locmem.LocMemCache"), "W002", "each process"),
        ({"SECURE_PROXY_SSL_HEADER": ("HTTP_X_FORWARDED_PROTO", "https")}, "E010", "SECURE_PROXY_SSL_HEADER"),
        ({"USE_X_FORWARDED_HOST": True}, "E010", "USE_X_FORWARDED_HOST"),
        ({"REST_FRAMEWORK": {"NUM_PROXIES": "1"}}, "E001", "NUM_PROXIES"),
        ({"MIDDLEWARE": WITHOUT_OURS}, "W001", "Nothing enforces"),
    ],
)
def test_settings(settings, changes, code, words):
    for name, value in changes.items():
        setattr(settings, name, value)
    assert list(found()) == [code]
    assert words in found()[code]


@pytest.mark.parametrize(("name", "key"), [("RATELIMITS", "TRUSTED_PROXY_COUNT"), ("REST_FRAMEWORK", "NUM_PROXIES")])
def test_a_declared_proxy_needs_a_count_and_0_will_do(settings, name, key):
    settings.USE_X_FORWARDED_HOST = True
    with pytest.raises(SystemCheckError, match=re.escape('Add RATELIMITS = {"TRUSTED_PROXY_COUNT": 1}')):
        call_command("check")
    setattr(settings, name, {key: 0})
    assert found() == {}


def test_a_policy_that_no_entry_point_reaches(settings, serve):
    settings.MIDDLEWARE = WITHOUT_OURS
    serve(path("report", Report.as_view()), path("page", page))
    make_policy("reports", "1/s", routes=["/**"])
    assert found() == {}
    make_policy("pages", "1/s", routes=["/page"])
    assert "'pages' is not enforced" in found()["W009"]
    make_policy("reports", "1 at once")
    assert "RateLimitMiddleware" in found()["E007"]


def test_invalid_rows_stop_a_deploy():
    make_policy("p", "5/min")
    Limit.objects.update(amount=None)
    Tier.objects.create(name="t", groups=5)
    LockoutRule.objects.create(minutes=0)
    Override(subject="gone:1", action="rate", rate="lots").save_base(raw=True)  # As loaddata does.
    call_command("check")
    with pytest.raises(SystemCheckError, match="Policy 'p', limits = '/min rolling'"):
        call_command("check", "--database", "default")
    with pytest.raises(CommandError, match=r"(?s)Tier 't', groups = 5.*Lockout, minutes.*'lots' is not a rate.*W010"):
        command("check")


@pytest.mark.django_db(transaction=True)
def test_no_row_stops_migrate():
    make_policy("p", "5/min")
    Limit.objects.update(amount=None)
    Tier.objects.create(name="t", groups=5)
    LockoutRule.objects.create(minutes=0)
    Override(subject="gone:1", action="rate", rate="lots").save_base(raw=True)
    call_command("migrate", skip_checks=False, verbosity=0, stderr=(report := StringIO()))
    assert re.findall(r"ratelimits\.(E\d+)", report.getvalue()).count("E007") == 3
    assert "E008" in report.getvalue()


def test_a_row_that_django_cannot_convert_is_reported():
    if connection.vendor != "sqlite":
        pytest.skip("Other databases refuse the value.")
    Override.objects.create(subject="ip:203.0.113.5", action="block")
    connection.cursor().execute("UPDATE ratelimits_override SET expires_at = '2031-13-01 00:00:00'")
    assert "month must be in 1..12" in found()["E007"]


@pytest.mark.parametrize("remedy", ["import", "admin"])
def test_the_hint_repairs_a_rollback_past_a_key_function(settings, admin_client, remedy):
    settings.ROOT_URLCONF = "tests.urls"
    policy = make_policy("teams", "5/min", routes=["/**"], per=["team"])
    settings.RATELIMITS = {}
    with pytest.raises(CommandError, match=r"(?s)E007.*delete it in the admin.*ratelimits import FILE --prune"):
        command("check")
    if remedy == "import":
        import_policies('[policies.older]\nlimits = ["5/min"]', "--prune")
    else:
        admin_client.post(f"/admin/ratelimits/policy/{policy.pk}/delete/", {"post": "yes"})
    assert not Policy.objects.filter(name="teams").exists()
    assert found() == {}


def test_memcached_that_is_down_is_reported(count_in, memcached):
    count_in(memcached)
    assert found() == {}
    memcached.stop()
    assert "PyMemcacheCache" in found()["W030"]


@pytest.mark.live
def test_a_database_store_that_cannot_count_is_reported(tmp_path, postgres):
    site = Site(tmp_path, DATABASES={"default": postgres.create()}, RATELIMITS={"LOCAL_PATH": None, "TIMEOUT": 5})
    site.migrate().manage("ratelimits", "check", "--strict")
    site.python("from django.db import connection\nconnection.cursor().execute('DROP TABLE ratelimits_count')")
    assert "ratelimits.W030" in site.manage("ratelimits", "check").stdout


@pytest.mark.live
def test_a_local_file_that_cannot_be_opened_is_reported(tmp_path):
    site = Site(tmp_path)
    site.set_up("")
    (tmp_path / "counts.sqlite3").unlink(missing_ok=True)
    (tmp_path / "counts.sqlite3").symlink_to(tmp_path / "elsewhere")
    assert "ratelimits.W030" in site.manage("ratelimits", "check").stdout


def test_a_missing_policy_fails_only_our_check(serve):
    serve(path("contact", ratelimit("contact")(page)))
    call_command("check", "--database", "default")
    with pytest.raises(CommandError, match="'contact', which does not exist, so /contact answers 503"):
        command("check")


def test_an_unknown_scope(serve, settings):
    serve(path("report", Report.as_view()))
    with pytest.raises(CommandError, match="W005: The throttle_scope 'reports'"):
        command("check")
    settings.SILENCED_SYSTEM_CHECKS = ["ratelimits.W005"]
    assert found() == {}


def test_a_scope_that_drf_throttles_is_not_ours(serve):
    class Scoped(ScopedRateThrottle):
        THROTTLE_RATES = {"reports": "1/s"}

    serve(path("report", Report.as_view(throttle_classes=[Scoped])))
    assert found() == {}


def test_a_view_without_the_throttle_is_no_problem(serve):
    serve(path("bare", Report.as_view(throttle_classes=[], throttle_scope=None)))
    make_policy("reports", "1/s", routes=["/**"])
    assert found() == {}


def test_a_tier_whose_group_does_not_exist(django_user_model):
    Tier.objects.create(name="pro", groups=["paying"])
    assert "“paying”, which does not exist" in found()["W007"]
    assert "Passed, with warnings" in command("check")
    with pytest.raises(CommandError):
        command("check", "--strict")
    django_user_model.groups.field.related_model.objects.create(name="paying")
    assert found() == {}


@pytest.mark.parametrize(
    ("routes", "part", "supplied"),
    [
        (["/vps/{id}"], "id", True),
        (["/vps/**"], "vps_id", True),
        (["/vps/7"], "vps_id", True),
        (["/vps/**"], "id", False),
        ([], "id", True),
    ],
)
def test_url_parts(routes, part, supplied):
    make_policy("p", "1/s", routes=routes, per=[f"url:{part}"])
    assert list(found()) == ([] if supplied else ["W008"])


def test_a_converter_that_looks_rows_up_breaks_no_check(serve):
    class TierConverter(StringConverter):
        def to_python(self, value):
            return Tier.objects.get(name=value)

    serve(pattern := path("plans/<str:tier>", page))
    pattern.pattern.converters = {"tier": TierConverter()}
    make_policy("p", "1/s", routes=["/plans/gone"])
    assert list(found()) == ["W014"]


def test_a_route_that_matches_no_url():
    make_policy("code-only", "1/s")
    make_policy("off", "1/s", routes=["/gone"], mode="off")
    assert found() == {}
    make_policy("p", "1/s", routes=["/pgae"])
    assert list(found()) == ["W014"]
    assert re.search("“/pgae”.*“/page”", found()["W014"])
    assert "Passed, with warnings" in command("check")


def test_routes_on_a_site_with_no_urls(settings):
    make_policy("p", "1/s", routes=["/page"])
    settings.ROOT_URLCONF = None
    assert found() == {}


@pytest.mark.live
def test_a_site_without_the_admin_from_first_migrate_to_fixed_row(tmp_path):
    (tmp_path / "bare_urls.py").write_text(
        "from django.urls import path\nfrom ratelimits import ratelimit\n"
        "urlpatterns = [path('', ratelimit('contact')(lambda request: None))]"
    )
    (tmp_path / "p.toml").write_text('[policies.contact]\nlimits = ["5/min"]\nmessage = "Arrêt"', "utf-8")
    site = Site(tmp_path, INSTALLED_APPS=base.INSTALLED_APPS[1:], ROOT_URLCONF="bare_urls")
    assert "Run `manage.py migrate`" in site.manage("ratelimits", "check", check=False).stderr
    site.migrate().migrate()
    site.python("make_policy('contact', '1/s').limits.update(amount=None)")
    assert "ratelimits.E007" in site.manage("migrate").stderr
    site.env["PYTHONIOENCODING"], site.forks = "ascii", False
    site.manage("ratelimits", "import", "p.toml")
    assert "Arrêt" in site.manage("ratelimits", "export").stdout
    site.manage("ratelimits", "check", "--strict")


@pytest.mark.live
def test_the_migrate_of_an_upgrade_does_not_ask_for_migrate(tmp_path):
    site = Site(tmp_path)
    site.manage("migrate", "ratelimits", "0001")
    assert "ratelimits.W003" in site.manage("ratelimits", "check", check=False).stderr
    assert "ratelimits.W003" not in site.manage("migrate").stderr


@pytest.mark.live
def test_a_site_without_auth(tmp_path):
    site = Site(tmp_path, INSTALLED_APPS=["ratelimits"], ROOT_URLCONF=None, MIDDLEWARE=[], TEMPLATES=[])
    assert "ratelimits.E003" in site.manage("check", check=False).stderr
