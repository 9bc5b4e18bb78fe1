"""Async DRF views, which dispatch in a way of their own."""

import pytest
from adrf.views import APIView
from adrf.viewsets import ViewSet
from django.urls import path
from rest_framework.response import Response

from ratelimits import ratelimit
from tests.helpers import make_policy, statuses
from tests.support.clients import token, wrong_token


class Bare(APIView):
    throttle_classes = []

    async def post(self, request):
        return Response()


class Mixed(ViewSet):
    async def list(self, request):
        return Response()

    @ratelimit("p")
    def create(self, request):
        return Response()


urlpatterns = [
    path("bare", Bare.as_view()),
    path("named", ratelimit("p")(Bare.as_view())),
    path("mixed", Mixed.as_view({"get": "list", "post": "create"})),
]
pytestmark = [pytest.mark.urls(__name__), pytest.mark.django_db]


@pytest.mark.parametrize("url", ["/bare", "/named", "/mixed"])
def test_token_users_have_a_budget_each(client, alice, bob, url):
    make_policy("p", "1/min", routes=["/bare"], per=["user"])
    assert [client.post(url, **token(user)).status_code for user in (alice, alice, bob)] == [200, 429, 200]


def test_wrong_tokens_are_charged(client, alice):
    make_policy("p", "2/hour", routes=["/**"], per=["ip"], counts="bad_credentials")
    assert statuses(lambda: client.post("/bare", **wrong_token()), 3) == [401, 401, 429]
    assert client.post("/bare", **token(alice)).status_code == 429
