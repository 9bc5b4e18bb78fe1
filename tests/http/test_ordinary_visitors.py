"""What must not happen to people who do nothing wrong, and the ways round a limit that sparing them must not open."""

import json
from base64 import b64encode

import pytest
from django.test import Client
from django.urls import path
from rest_framework.authentication import BaseAuthentication, TokenAuthentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework_simplejwt.authentication import JWTAuthentication
from rest_framework_simplejwt.views import TokenRefreshView

from ratelimits import peek
from ratelimits.models import Override
from tests.helpers import make_policy, statuses
from tests.support import urls, views
from tests.support.clients import budget, token, url, wrong_token
from tests.support.commands import command
from tests.support.logs import line


class OwnHeader(BaseAuthentication):
    def authenticate(self, request):
        raise AuthenticationFailed


class KeyAndSecret(BaseAuthentication):
    def authenticate(self, request):
        return None

    def authenticate_header(self, request):
        return "Key"


class JwtInCookie(JWTAuthentication):
    def get_header(self, request):
        return f"Bearer {request.COOKIES['jwt']}".encode()


urlpatterns = [
    path("key-and-secret", views.Private.as_view(authentication_classes=[KeyAndSecret])),
    path("jwt-cookie", views.Private.as_view(authentication_classes=[JwtInCookie])),
    path("users/<str:name>", views.Private.as_view()),
    *urls.urlpatterns,
    path("own-header", views.Private.as_view(authentication_classes=[OwnHeader, TokenAuthentication])),
    path("refresh", TokenRefreshView.as_view()),
]


@pytest.fixture(autouse=True)
def _site(site, settings):
    settings.ROOT_URLCONF = __name__


@pytest.fixture
def guesses():
    make_policy("p", "20/10min", routes="/**", per="ip", counts="bad_credentials")
    return lambda: 20 - peek("p", key="127.0.0.1").remaining


@pytest.mark.parametrize(
    ("path", "header"), [("/private", "Token old"), ("/jwt", "Bearer a.b.c"), ("/private", "Other x")]
)
def test_polling_with_one_rejected_token_is_one_guess(client, alice, guesses, path, header):
    for n in range(25):
        assert client.post(f"{path}?since={n}", {"n": n}, headers={"Authorization": header}).status_code == 401
    assert guesses() == 1
    assert client.get(path, **token(alice)).status_code == 200


def test_so_is_refreshing_one_expired_jwt(client, guesses):
    for refresh in ("a.b.c", "a.b.c", "a.b.d"):
        assert client.post("/refresh", {"refresh": refresh}, content_type="application/json").status_code == 401
    assert guesses() == 2


def test_each_other_token_is_a_guess_and_so_is_the_same_one_in_the_next_period(client, guesses, clock):
    for key in "abab":
        client.get("/private", headers={"Authorization": f"Token {key}"})
    assert guesses() == 2
    clock.tick(600)
    client.get("/private", headers={"Authorization": "Token a"})
    assert guesses() == 1


def test_a_constant_token_hides_no_guess_that_the_sites_own_class_reads(client, guesses):
    for n, secret in enumerate("aaabc"):
        client.get("/own-header", headers={"Authorization": "Token old", "X-Client": secret, "X-Request-Id": str(n)})
    assert guesses() == 3
    statuses(lambda: client.post("/own-header", {"pin": 1}), 2)
    assert guesses() == 5


@pytest.mark.parametrize("path", ["/key-and-secret", "/jwt-cookie"])
def test_a_secret_in_another_header_or_a_cookie_is_a_guess_too(client, guesses, path):
    for secret in "aab":
        headers = {"Cookie": f"jwt={secret}"} if "jwt" in path else {"Authorization": "Key acme", "X-Secret": secret}
        assert client.get(path, headers=headers).status_code == 401
    assert guesses() == 2


def test_only_the_404_of_a_file_is_spared(client):
    make_policy("p", "2/min", routes="/**", per="ip", counts="failures", statuses=[401, 404], ban="1d")
    assert statuses(lambda: client.get("/missing.js"), 5) == [404] * 5
    assert statuses(lambda: client.get("/users/x.js", **wrong_token()), 3) == [401, 401, 429]
    assert client.get("/files/a.png").status_code == 429


def test_one_forged_header_on_an_intranet_lifts_nobody_elses_ban(clock):
    make_policy("p", "1/min", routes="/**", per="ip", ban="1d")
    banned = Client(REMOTE_ADDR="10.6.6.6")
    statuses(lambda: banned.get("/plain"), 2)
    clock.tick(60)
    Client(REMOTE_ADDR="10.5.5.5").get("/plain", headers={"X-Forwarded-For": "1.1.1.1"})
    assert banned.get("/plain").status_code == 429


def test_replay_bans_no_proxy(tmp_path):
    make_policy("p", "5/min", routes="/**", per="ip", ban="1d")
    lines = [line(second, "10.0.0.1").rstrip() + ' "8.8.8.8"\n' for second in [0] * 10 + [600] * 3]
    (log := tmp_path / "access.log").write_text("".join(lines))
    [caller] = json.loads(command("replay", "--json", log))["policies"]["p"]["callers"]
    assert (caller["refused"], caller["bans"]) == (5, 0)


def test_each_wrong_password_is_a_guess(client, alice, guesses):
    statuses(lambda: client.get("/private", headers={"Authorization": f"Basic {b64encode(b'alice:x').decode()}"}), 3)
    statuses(lambda: client.post("/token", {"username": "alice", "password": "x"}), 3)
    assert guesses() == 6


@pytest.mark.parametrize(
    ("peer", "header", "is_banned"),
    [
        ("10.0.0.1", "X-Forwarded-For", False),
        ("10.0.0.1", "X-Real-IP", False),
        ("10.0.0.1", "X-Other", True),
        ("93.184.216.34", "X-Forwarded-For", True),
    ],
)
def test_an_address_that_we_take_for_a_proxys_is_not_banned(clock, peer, header, is_banned):
    make_policy("p", "2/min", routes="/**", per="ip", ban="1d")
    scanner, visitor = (Client(REMOTE_ADDR=peer, headers={header: each}) for each in ("8.8.8.8", "9.9.9.9"))
    assert statuses(lambda: scanner.get("/plain"), 3) == [200, 200, 429]
    clock.tick(60)
    assert visitor.get("/plain").status_code == (429 if is_banned else 200)


def test_a_public_proxys_ban_ends_once_it_is_detected(clock):
    make_policy("p", "2/min", routes="/**", per="ip", ban="1d")
    client = Client(REMOTE_ADDR="93.184.216.34", headers={"X-Forwarded-For": "8.8.8.8"})
    statuses(lambda: client.get("/plain"), 25)
    clock.tick(60)
    assert client.get("/plain").status_code == 200


def test_a_user_behind_a_proxy_is_still_banned(clock, alice):
    make_policy("p", "1/min", routes="/**", ban="1d")
    client = Client(REMOTE_ADDR="10.0.0.1", HTTP_X_FORWARDED_FOR="8.8.8.8", **token(alice))
    statuses(lambda: client.get("/api"), 2)
    clock.tick(60)
    assert client.get("/api").status_code == 429


@pytest.mark.parametrize("per", ["ip", "user"])
def test_staff_reach_the_pages_that_they_have_permission_for(staff, per):
    make_policy("p", "1/day", routes="/**", per=per, ban="1d")
    client = staff("change_policy")
    assert statuses(lambda: client.get("/plain"), 2) == [200, 429]
    assert [client.get(page).status_code for page in ("/admin/", url("policy_changelist"))] == [200, 200]
    assert client.post("/admin/login/", {"username": "root", "password": "x"}).status_code == 429
    Override.objects.create(subject="127.0.0.1", action="block")
    assert client.get(url("policy_changelist")).status_code == 200
    assert staff("view_user").get("/admin/").status_code == 403


@pytest.mark.parametrize("other", [{"counts": "failures", "statuses": [404]}, {"counts": "bad_credentials"}, {}])
def test_the_headers_describe_the_rate_that_the_caller_is_spending(client, other):
    make_policy("other", "3/min" if other else "3 at once", routes="/**", **other)
    assert budget(client.get("/plain"))[0] == 3
    make_policy("quota", "1000/day", routes="/**")
    assert budget(client.get("/plain")) == (1000, 999)
