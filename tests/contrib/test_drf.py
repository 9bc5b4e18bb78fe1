"""DRF's throttle protocol holds."""

import pytest
from django.urls import path
from rest_framework.exceptions import Throttled
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.throttling import BaseThrottle
from rest_framework.views import APIView

from ratelimits.throttling import PolicyThrottle
from tests.helpers import make_policy, statuses

heard = []


class Daily(BaseThrottle):
    def allow_request(self, request, view):
        return "spent" not in request.GET

    def wait(self):
        return 86_400


class Both(APIView):
    throttle_classes = [PolicyThrottle, Daily]

    def get(self, request):
        return Response()


class Hooked(Both):
    def throttled(self, request, wait):
        heard.append(wait)
        if "own" in request.GET:
            raise Throttled(wait, "Our own words.")
        if "silent" not in request.GET:
            super().throttled(request, wait)


urlpatterns = [path("both", Both.as_view()), path("hooked", Hooked.as_view())]
pytestmark = [pytest.mark.urls(__name__), pytest.mark.usefixtures("db", "clock", "with_or_without_middleware")]


@pytest.fixture(autouse=True)
def spent(db, clock, with_or_without_middleware, client):
    make_policy("p", "1/hour", routes=["/**"])
    client.get("/both")
    heard.clear()


@pytest.mark.parametrize(
    ("query", "wait", "said"), [("", "3600", "Jan. 1, 2030, 1 p.m."), ("?spent", "86400", "Jan. 2, 2030, noon")]
)
def test_the_longest_wait_is_given(client, query, wait, said):
    response = client.get(f"/both{query}")
    assert (response.status_code, response["Retry-After"], response.json()["policy"]) == (429, wait, "p")
    assert said in response.json()["detail"]


@pytest.mark.parametrize(("query", "words"), [("", "Too many"), ("?silent", "Too many"), ("?own", "Our own words.")])
def test_the_views_hook_is_called_and_may_answer(client, query, words):
    response = client.get(f"/hooked{query}")
    assert (response.status_code, response["X-RateLimit-Remaining"], heard) == (429, "0", [3600])
    assert response.json()["detail"].startswith(words)


def test_the_throttle_can_be_asked_without_a_view(rf):
    throttle = PolicyThrottle()
    assert throttle.allow_request(Request(rf.get("/x", REMOTE_ADDR="192.0.2.1")), None)
    assert not throttle.allow_request(Request(rf.get("/x", REMOTE_ADDR="192.0.2.1")), None)
    assert throttle.wait() == 3600


def test_another_throttles_refusal_is_its_own(client):
    assert statuses(lambda: client.get("/both?spent", REMOTE_ADDR="192.0.2.1"), 1) == [429]
    assert "policy" not in client.get("/both?spent", REMOTE_ADDR="192.0.2.2").json()
