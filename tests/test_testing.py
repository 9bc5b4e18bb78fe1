import pytest
from django.contrib.auth.models import User
from django.http import HttpResponse
from django.urls import path

from ratelimits.models import LockoutRule, Override, Policy, Tier
from ratelimits.testing import load_policies, override_policy, reset
from tests.helpers import make_policy, statuses
from tests.support.commands import export_policies

urlpatterns = [path("", lambda request: HttpResponse())]
pytestmark = [pytest.mark.django_db, pytest.mark.urls(__name__)]


def test_reset_clears_counts_and_remembered_refusals(client):
    make_policy("all", "1/hour", routes=["/**"])
    assert statuses(lambda: client.get("/"), 2) == [200, 429]
    reset()
    assert client.get("/").status_code == 200


def test_override_policy_changes_only_what_it_is_given(client):
    make_policy("all", "9/hour", routes=["/**"], code="slow_down", tiers={"pro": ["99/hour"]})
    with override_policy("all", "1/hour"):
        assert client.get("/").status_code == 200
        assert client.get("/").json()["code"] == "slow_down"
        with override_policy("all", mode="off"):
            assert client.get("/").status_code == 200
        assert client.get("/").status_code == 429
    assert client.get("/")["X-RateLimit-Limit"] == "9"


def test_everything_is_put_back_but_the_tests_own_rows(tmp_path):
    make_policy("wide", "100/min", tiers={"pro": ["200/min"]})
    make_policy("narrow", "5/min", capped_by="wide", replaced_by=["wide"])
    before, uids = export_policies(), list(Policy.objects.values_list("uid"))
    (file := tmp_path / "limits.toml").write_text(
        '[tiers.pro]\ngroups = ["paying"]\n[tiers.new]\n'
        '[policies.new]\nlimits = ["50/min"]\ntiers = { new = ["60/min"] }\n'
        '[policies.narrow]\nlimits = ["1/min"]\ncapped_by = "new"\nreplaced_by = ["new"]\n'
        "[lockout]\nminutes = 3\n",
        encoding="utf-8-sig",
    )
    with pytest.raises(ZeroDivisionError), load_policies(file):
        assert LockoutRule.current().minutes == 3
        Override.objects.create(subject="ip:203.0.113.5", action="tier", tier=Tier.objects.get(name="new"))
        User.objects.create(username="kept")
        raise ZeroDivisionError
    assert (export_policies(), list(Policy.objects.values_list("uid"))) == (before, uids)
    assert LockoutRule.current().minutes == 15
    assert User.objects.filter(username="kept").exists()


def test_a_bad_policy_names_its_fault():
    with pytest.raises(ValueError, match="fortnight"), override_policy("all", "1/fortnight"):
        pass
    assert not Policy.objects.filter(name="all").exists()
