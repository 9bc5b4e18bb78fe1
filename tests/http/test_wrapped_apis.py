"""A DRF view's token users are counted as themselves, whatever wraps the view."""

from functools import partial

import pytest
from django.http import HttpResponse
from django.urls import path
from django.views import View

from ratelimits import peek
from tests.helpers import make_policy, statuses
from tests.support.clients import token
from tests.support.views import Unthrottled, ran


def without_wraps(view):
    def wrapper(request):
        return HttpResponse(ran.append("own work")) if "own" in request.GET else view(request)

    return wrapper


class Wrapper:
    def __init__(self, view):
        self.view = view

    def __call__(self, request):
        return self.view(request)


class Dispatcher(View):
    def get(self, request):
        return Unthrottled.as_view()(request)


SEEN_THROUGH = {
    "closure": without_wraps(without_wraps(Unthrottled.as_view())),
    "object": Wrapper(Unthrottled.as_view()),
    "partial": partial(Unthrottled.as_view()),
    "lambda": lambda request: Unthrottled.as_view()(request),
}
VIEWS = SEEN_THROUGH | {"dispatcher": Dispatcher.as_view(), "sometimes": without_wraps(Unthrottled.as_view())}
urlpatterns = [path(name, view) for name, view in VIEWS.items()]
pytestmark = [pytest.mark.urls(__name__), pytest.mark.django_db]


@pytest.mark.parametrize("limit", ["1/min", "1/min bucket"])
@pytest.mark.parametrize("name", [*SEEN_THROUGH, "dispatcher"])
def test_each_user_has_a_budget_and_the_address_pays_nothing(client, alice, bob, name, limit):
    make_policy("p", limit, "1 at once", routes=["/**"])
    assert [client.get(f"/{name}", **token(user)).status_code for user in (alice, alice, bob)] == [200, 429, 200]
    assert peek("p", key="127.0.0.1").allowed


@pytest.mark.parametrize("name", SEEN_THROUGH)
def test_an_address_that_is_spent_holds_back_no_token_user(client, alice, name):
    make_policy("p", "1/min", routes=["/**"])
    assert statuses(lambda: client.get(f"/{name}"), 2) == [200, 429]
    assert client.get(f"/{name}", **token(alice)).status_code == 200


def test_a_wrapper_that_does_work_of_its_own_is_no_way_around_a_limit(client):
    make_policy("p", "1/min", routes=["/**"])
    assert statuses(lambda: client.post("/sometimes?own"), 5)[2:] == [429] * 3
