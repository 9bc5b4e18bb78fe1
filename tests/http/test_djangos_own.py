"""Django's redirects, caches and languages cost a caller nothing extra, and give no free ride."""

import subprocess

import pytest
from django.conf.urls.i18n import i18n_patterns
from django.core import checks
from django.core.cache import cache
from django.urls import path
from django.views.decorators.cache import cache_page
from django.views.decorators.http import etag

from ratelimits import ratelimit
from ratelimits.models import Override
from tests.helpers import make_policy, statuses
from tests.servers import program
from tests.support.clients import MIDDLEWARE, left, token, wrong_token
from tests.support.views import Api, plain

UPDATE, FETCH = "django.middleware.cache.UpdateCacheMiddleware", "django.middleware.cache.FetchFromCacheMiddleware"
LOCALE = "django.middleware.locale.LocaleMiddleware"
urlpatterns = [
    path("report/", plain),
    path("named", ratelimit("p")(plain)),
    path("cached", cache_page(60)(ratelimit("p")(plain))),
    path("cached-api", cache_page(60)(Api.as_view())),
    path("api", Api.as_view()),
    path("tagged-api", etag(lambda request: "a")(Api.as_view())),
    *i18n_patterns(path("news/", plain)),
]
pytestmark = [pytest.mark.urls(__name__), pytest.mark.django_db]


@pytest.fixture(autouse=True)
def empty_cache():
    cache.clear()


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize("url", ["/report", "/news/", "/news"])
def test_a_redirect_by_django_is_not_charged(client, settings, url, ours_first):
    others = [LOCALE, *settings.MIDDLEWARE[:-1]]
    settings.MIDDLEWARE = [MIDDLEWARE, *others] if ours_first else [*others, MIDDLEWARE]
    make_policy("p", "1/10min", routes=["/report/", "/news/"], per=["ip"])
    assert statuses(lambda: client.get(url, follow=True), 2) == [200, 429]


def test_nor_is_a_redirect_to_the_sign_in_page(client, settings, alice):
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE[:-1],
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
        MIDDLEWARE,
    ]
    make_policy("p", "1/10min", routes=["/report/"], per=["ip"])
    assert client.get("/report/").status_code == 302
    client.force_login(alice)
    assert statuses(lambda: client.get("/report/"), 2) == [200, 429]


def test_an_unknown_path_is_charged(client, settings):
    settings.APPEND_SLASH = False
    make_policy("p", "1/min", routes=["/**"])
    assert statuses(lambda: client.get("/report"), 2) == [404, 429]


def test_the_page_cache_must_come_after_us(settings):
    def errors():
        return [each.id for each in checks.run_checks(tags=["ratelimits"]) if each.is_serious()]

    others = settings.MIDDLEWARE[:-1]
    settings.MIDDLEWARE = [UPDATE, *others, FETCH, MIDDLEWARE]
    assert errors() == ["ratelimits.E009"]
    settings.MIDDLEWARE = [UPDATE, *others, MIDDLEWARE, FETCH]
    assert errors() == []


@pytest.mark.parametrize(("url", "site_wide"), [("/named", True), ("/cached", False), ("/cached-api", False)])
def test_cached_pages_are_counted_and_carry_no_other_callers_headers(client, settings, url, site_wide):
    if site_wide:
        settings.MIDDLEWARE = [UPDATE, *settings.MIDDLEWARE, FETCH]
    make_policy("p", "2/min", routes=["/cached-api"])
    Override.objects.create(subject="ip:192.0.2.1", action="exempt")
    responses = [client.get(url) for _ in range(3)]
    assert [(each.status_code, left(each)) for each in responses] == [(200, 1), (200, 0), (429, 0)]
    assert left(client.get(url, REMOTE_ADDR="192.0.2.1")) is None


@pytest.mark.parametrize("url", ["/cached", "/cached-api"])
def test_without_the_middleware_a_cached_page_has_no_limit_headers(client, no_middleware, url):
    make_policy("p", "2/min", routes=["/cached-api"])
    assert [left(client.get(url)) for _ in range(2)] == [1, None]


@pytest.mark.parametrize(("url", "site_wide"), [("/api", True), ("/cached-api", False)])
def test_a_cached_api_page_is_charged_to_its_tokens_user(client, settings, alice, bob, url, site_wide):
    if site_wide:
        settings.MIDDLEWARE = [UPDATE, *settings.MIDDLEWARE, FETCH]
    make_policy("p", "2/min", routes=["/**"])
    assert [left(client.get(url, **token(user))) for user in (alice, alice, bob, bob)] == [1, 0, 1, 0]
    assert left(client.get(url, headers={"Authorization": "Token wrong"})) == 1


def test_so_is_a_304_from_djangos_decorator(client, alice, bob):
    make_policy("p", "2/min", routes=["/**"])
    answers = [client.get("/tagged-api", HTTP_IF_NONE_MATCH='"a"', **token(user)) for user in (alice, bob)]
    assert [(each.status_code, left(each)) for each in answers] == [(304, 1), (304, 1)]


def test_a_wrong_token_sent_for_a_cached_page_is_a_bad_credential(client):
    make_policy("p", "2/min", routes=["/**"], per=["ip"], counts="bad_credentials")
    assert statuses(lambda: client.get("/cached-api"), 3) == [200] * 3
    assert statuses(lambda: client.get("/cached-api", **wrong_token()), 3) == [200, 200, 429]


def test_a_client_that_prefers_problem_json_gets_it(client):
    make_policy("p", "1/min")
    client.get("/named")
    response = client.get("/named", headers={"Accept": "application/problem+json, text/html;q=0.1"})
    assert response["Content-Type"] == "application/problem+json"


def test_the_draft_headers_say_when_one_more_fits(client, settings, clock):
    settings.RATELIMITS = {"RESPONDERS": {"/**": "ratelimits.responses.IetfResponder"}}
    make_policy("p", "60/hour bucket")
    assert [client.get("/named")["RateLimit"] for _ in range(60)][-1] == '"p";r=0;t=60'


@pytest.mark.slow
def test_a_refusal_in_german(client, settings, tmp_path, clock):
    (folder := tmp_path / "de/LC_MESSAGES").mkdir(parents=True)
    (folder / "django.po").write_text(
        'msgid ""\nmsgstr "Content-Type: text/plain; charset=UTF-8\\nPlural-Forms: nplurals=2; plural=n != 1;\\n"\n'
        'msgid "Too Many Requests"\nmsgstr "Zu viele Anfragen"\n'
        'msgid "Too many requests. Try again in %d second."\n'
        'msgid_plural "Too many requests. Try again in %d seconds."\n'
        'msgstr[0] "In %d Sekunde wieder."\nmsgstr[1] "In %d Sekunden wieder."\n'
    )
    subprocess.run([program("msgfmt"), "-o", folder / "django.mo", folder / "django.po"], check=True)
    settings.LOCALE_PATHS, settings.MIDDLEWARE = [tmp_path], [LOCALE, *settings.MIDDLEWARE]
    make_policy("p", "1/30s")
    client.get("/named")
    page = client.get("/named", headers={"Accept": "text/html", "Accept-Language": "de"}).text
    assert "<h1>Zu viele Anfragen</h1>" in page
    assert "In 30 Sekunden wieder." in page
    assert client.get("/named").json()["title"] == "Too Many Requests"
