import re
from datetime import timedelta
from html import unescape
from unittest.mock import patch

import pytest
from django.contrib.auth.models import Permission
from django.db.models import F
from django.http import HttpRequest

import ratelimits
from ratelimits.models import Change, LockoutRule, Override, Policy, Tier
from tests.support.clients import left, save_anyway, url
from tests.support.commands import import_policies, run

pytestmark = pytest.mark.usefixtures("console_site")
SITE = r"""
tiers = { pro = { priority = 3 }, team = {} }
[policies.api]
routes = ["/api/**"]
limits = ["5/min", "100/month"]
tiers.pro = "50/min"
per = ["user", "ip"]
description = "a -> \"b\"\nc: \u00a0 \\x41 \U000e0001 none"
[policies.wide]
limits = "9/day"
per = "ip"
replaced_by = ["api"]
"""


def link(change):
    return f"{url('change_changelist')}{change.pk}/undo/"


def shown(client, change):
    """What the Apply button of the preview sends."""
    page = client.get(link(change)).text
    return dict(re.findall('name="(apply)" value="([^"]+)"', page)) or pytest.fail(page[page.index("<form m") :])


def undo(client, change):
    """With a double click."""
    data = shown(client, change)
    for _click in range(2):
        assert "The change has been undone." in client.post(link(change), data, follow=True).text


def latest(**where):
    return Change.objects.filter(**where).first()


def delete(client, name):
    client.post(f"{url('policy_changelist')}{Policy.objects.get(name=name).pk}/delete/", {"post": "yes"})
    return latest(kind="policy", action="delete")


def test_a_revert_keeps_later_edits_to_other_fields_and_tiers(admin_client):
    import_policies('tiers = {pro = {}, team = {}}\npolicies.p = {limits = "9/s", tiers.pro = "50/s"}')
    import_policies('policies.p = {limits = "1/s", tiers.pro = "5/s", warn_at = 80}')
    bad = latest()
    import_policies('policies.p = {limits = "1/s", tiers = {pro = "5/s", team = "7/s"}, warn_at = 80, code = "x"}')
    undo(admin_client, bad)
    assert (latest().pk, latest().imported, bool(latest().user_pk)) == (bad.pk + 2, False, True)
    reverted = run("export")
    import_policies('policies.p = {limits = "9/s", tiers = {pro = "50/s", team = "7/s"}, code = "x"}')
    assert run("export") == reverted


def test_a_policy_is_restored_whole(admin_client, alice_client):
    import_policies(SITE)
    run("override", "192.0.2.7", "--block", "--policy", "api")
    run("override", "192.0.2.7", "--remove")
    Change.objects.update(made_at=F("made_at") - timedelta(minutes=1))
    run("override", "192.0.2.8", "--block", "--policy", "api", "--until", "2999-01-01")
    alice_client.get("/api/items")
    ratelimits.grant("wide", key="192.0.2.9", amount=10)
    columns = ("pk", "subject", "action", "amount", "idents", "expires_at__date", "policy__name")
    file, overrides = run("export"), list(Override.objects.values(*columns))
    undo(admin_client, delete(admin_client, "api"))
    assert run("export") == file
    undo(admin_client, delete(admin_client, "wide"))
    assert list(Override.objects.values(*columns)) == overrides
    assert left(alice_client.get("/api/items")) == 3


def test_additions_renames_overrides_and_the_lockout_rule(admin_client, alice):
    import_policies(SITE + "[lockout]\nminutes = 60")
    for change in latest(kind="lockoutrule"), latest(name="team"), latest(name="wide"):
        undo(admin_client, change)
    tier = Tier.objects.get()
    admin_client.post(f"{url('tier_changelist')}{tier.pk}/change/", {"name": "gold", "priority": 3})
    undo(admin_client, latest(name="gold"))
    import_policies('policies.new = {renamed_from = "api", limits = "1/s"}')
    undo(admin_client, latest())
    assert (LockoutRule.current().minutes, Policy.objects.get().name) == (15, "api")
    assert Tier.objects.get(name="pro") == tier

    run("override", "alice", "--rate", "7/min", "--policy", "api")
    added, row = latest(), Override.objects.get()
    form = {"subject": "user:alice", "action": "rate", "rate": "70/min", "policy": row.policy_id}
    save_anyway(admin_client, f"{url('override_changelist')}{row.pk}/change/", form)
    edit = latest(action="change", kind="override")
    undo(admin_client, edit)
    assert Override.objects.get().rate == row.rate
    assert "override user:alice" in admin_client.get(link(added)).text
    undo(admin_client, added)
    assert "It has been deleted since" in admin_client.get(link(edit)).text


def test_only_what_was_shown_is_applied(admin_client):
    for limit in "9/s", "1/s":
        import_policies(f'policies.p.limits = "{limit}"')
    bad = latest()
    data = shown(admin_client, bad)
    import_policies('policies.p.limits = "2/s"')
    assert "changed since the preview" in admin_client.post(link(bad), data).text
    assert Policy.objects.get().limits.get().amount == 2


def test_it_needs_the_permissions_and_an_override_needs_its_policy(admin_client, client, bob):
    import_policies(SITE)
    run("override", "192.0.2.8", "--block", "--policy", "api")
    deletion = delete(admin_client, "api")
    assert "There is no policy 'api'" in unescape(admin_client.get(link(latest(kind="override"))).text)
    bob.is_staff = True
    bob.save()
    client.force_login(bob)
    assert client.get(link(deletion)).status_code == 403
    bob.user_permissions.set(Permission.objects.filter(codename__in=["view_change", "add_policy", "change_policy"]))
    assert "add_override" in client.post(link(deletion), shown(admin_client, deletion)).text
    assert not Policy.objects.filter(name="api")


def test_a_reset_offers_nothing(admin_client, alice_client):
    import_policies(SITE)
    alice_client.get("/api/items")
    admin_client.post(url("reset"), {"q": "alice"})
    page = admin_client.get(url("change_changelist")).text
    assert link(latest()) not in page
    assert link(latest(action="add")) in page


def test_a_restored_policy_keeps_its_history(admin_client):
    for limit in "9/s", "1/s":
        import_policies(f'policies.old.limits = "{limit}"')
    bad = latest()
    undo(admin_client, delete(admin_client, "old"))
    import_policies('policies.new = {renamed_from = "old", limits = "1/s"}')
    assert link(bad) in admin_client.get(f"{url('policy_changelist')}{Policy.objects.get().pk}/history/").text
    undo(admin_client, bad)
    assert Policy.objects.get(name="new").limits.get().amount == 9


def test_a_policy_in_use_stays_and_no_file_is_mentioned(admin_client):
    import_policies(SITE)
    run("override", "192.0.2.8", "--block", "--policy", "wide")
    policy_page = unescape(admin_client.get(link(latest(name="wide"))).text)
    assert "<li>Policy 'wide' cannot be deleted: it has overrides (1). Delete them first.</li>" in policy_page
    tier_page = unescape(admin_client.get(link(latest(name="pro"))).text)
    assert "<li>Tier 'pro' cannot be deleted: policy 'api' has limits for it. Remove them.</li>" in tier_page


def test_a_revert_tries_only_the_urls_that_it_concerns(admin_client):
    file = 'tiers.pro = {}\npolicies.p = {routes = "/api/items", limits = "9/s", tiers.pro = "20/s"}'
    import_policies(file)
    import_policies(file.replace("9/s", "1/s"))
    with patch.object(HttpRequest, "__init__", autospec=True, side_effect=HttpRequest.__init__) as made_up:
        shown(admin_client, latest())
    assert 0 < made_up.call_count < 30  # The admin alone has more URLs than that.


def test_a_grant_is_not_restored_once_it_has_been_made_again(admin_client):
    import_policies(SITE)
    ratelimits.grant("wide", key="192.0.2.9", amount=10, id="order-1")
    deletion = delete(admin_client, "wide")
    import_policies(SITE)
    ratelimits.grant("wide", key="192.0.2.9", amount=10, id="order-1")
    page = admin_client.get(link(deletion)).text
    data = dict(re.findall('name="(apply)" value="([^"]+)"', page))
    assert "already exists" in admin_client.post(link(deletion), data).text
    assert Override.objects.count() == 1
