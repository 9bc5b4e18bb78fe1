"""``@sensitive_variables`` reaches the site's code through every entry point."""

import sys

import pytest
from django.contrib.auth.models import AnonymousUser
from django.views.debug import ExceptionReporter
from django.views.decorators.debug import sensitive_variables
from rest_framework.decorators import api_view

from ratelimits import charge, hold, ratelimit
from ratelimits.middleware import RateLimitMiddleware
from tests.helpers import make_policy

pytestmark = pytest.mark.django_db
CARD = "4111"


def pay(request):
    card = CARD * 4
    raise RuntimeError(len(card))


def holds(request):
    with hold("p", request=request):
        pay(request)


def report(request, error):
    frames = ExceptionReporter(request, *error, is_email=True).get_traceback_data()["frames"]
    assert "pay" in [frame["function"] for frame in frames]
    return str([frame["vars"] for frame in frames])


@pytest.fixture
def request_(rf):
    request = rf.get("/")
    request.user = AnonymousUser()
    return request


@pytest.mark.parametrize(
    "wrap",
    [
        ratelimit,
        lambda name: lambda view: api_view()(ratelimit(name)(view)),
        lambda name: RateLimitMiddleware,
        lambda name: lambda view: holds,
    ],
    ids=["decorator", "decorator in DRF", "middleware", "hold"],
)
def test_in_a_view(request_, wrap):
    make_policy("p", "5/min")
    try:
        sensitive_variables("card")(wrap("p")(pay))(request_)
    except RuntimeError:
        error = sys.exc_info()
    shown = report(request_, error)
    assert CARD * 4 not in shown


def test_in_a_key_function(request_, settings, caplog):
    settings.RATELIMITS = {"KEYS": {"card": f"{__name__}.pay"}}
    make_policy("p", "5/min", per=["card"])
    sensitive_variables("card")(charge)("p", request=request_)
    assert CARD * 4 not in report(request_, caplog.records[0].exc_info)
