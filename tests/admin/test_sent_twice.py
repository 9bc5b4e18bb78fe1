"""A form that reaches the server twice, as after a double click without JavaScript, does its work once."""

import re

import pytest

from ratelimits.models import Change, Override, Policy
from tests.support.clients import save_anyway, url
from tests.support.commands import import_policies

pytestmark = pytest.mark.usefixtures("console_site")


@pytest.mark.parametrize("lasts", ["", "1h"])
@pytest.mark.parametrize("action", [{"action": "block"}, {"action": "rate", "rate": "70/min"}])
def test_add_override(admin_client, alice, action, lasts):
    import_policies('policies.api = {limits = "9/min", routes = ["/api/**"]}')
    form = {"subject": "alice", "policy": Policy.objects.get().pk, "lasts": lasts, **action}
    for _click in range(2):
        assert admin_client.post(url("override_add"), form).status_code == 302
    assert (Override.objects.count(), Change.objects.filter(kind="override").count()) == (1, 1)


def test_an_override_that_differs_from_the_newest_is_added(admin_client, alice):
    for rate, lasts in ("7/min", ""), ("9/min", ""), ("7/min", ""), ("7/min", "1h"):
        save_anyway(
            admin_client, url("override_add"), {"subject": "alice", "action": "rate", "rate": rate, "lasts": lasts}
        )
    assert Override.objects.count() == 4


def test_apply(admin_client):
    form = {"text": 'policies.api.limits = "9/min"'}
    preview = admin_client.post(url("policy_import"), form).text
    form["apply"] = re.search('name="apply" value="([^"]+)"', preview)[1]
    for message in "Imported: 1 change.", "The file has already been imported.":
        assert message in admin_client.post(url("policy_import"), form, follow=True).text
    assert Change.objects.count() == 1
