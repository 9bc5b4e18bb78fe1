"""The manual's examples of plans and usage do what they say."""

import json
import sys
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest import mock

from django.template import RequestContext, Template
from django.test import RequestFactory

from ratelimits import charge, peek
from tests.helpers import make_policy
from tests.support.commands import import_policies
from tests.support.manual import block
from tests.support.urlconfs import urlconf

PAGE = "docs/metered.md"


def test_plans_and_usage(db, settings, monkeypatch, client, clock):
    rows = {"globex": SimpleNamespace(tier="pro", started_at=datetime(2029, 3, 9, tzinfo=UTC))}
    models = mock.Mock()
    models.Subscription.objects.filter = lambda team: mock.Mock(first=lambda: rows.get(team))
    monkeypatch.setitem(sys.modules, "billing.models", models)
    names = {"team": lambda request: "acme"}
    for holding in ("PLANS", "Subscription", "my_usage", "def tokens_left"):
        exec(block(PAGE, "python", holding), names)
    monkeypatch.setitem(sys.modules, "billing.limits", SimpleNamespace(**names))
    settings.RATELIMITS, settings.ROOT_URLCONF = names["RATELIMITS"], urlconf(*names["urlpatterns"])
    import_policies(block(PAGE, "toml", "[tiers.pro]"))
    make_policy("exports", "5/day", per="user")

    charge("tokens", key="acme", cost=600)
    assert peek("tokens", key="globex").limit == 1_000_000
    assert client.get("/api/usage").json() == json.loads(block(PAGE, "json", '"budgets"'))
    request = RequestFactory().get("/")
    assert names["tokens_left"](request) == 9400
    assert Template(block(PAGE, "html", "usage_bars")).render(RequestContext(request)).count("<meter") == 2
