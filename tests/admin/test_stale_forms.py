"""A form that was opened before someone else's change."""

from datetime import timedelta
from html.parser import HTMLParser

import pytest
from django.contrib.auth.models import Group, Permission
from django.utils import timezone

from ratelimits.models import Change, Limit, LockoutRule, Override, Policy, Tier
from tests.admin.test_policies import errors, text
from tests.helpers import make_policy
from tests.support.clients import confirmation
from tests.support.commands import export_policies, import_policies

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("policy_site")]


class Tab(HTMLParser):
    """A page's form, which is posted as a browser would post it."""

    def __init__(self, client, row):
        super().__init__()
        self.client, self.url = client, f"/admin/ratelimits/{row._meta.model_name}/{row.pk}/change/"
        self.show(client.get(self.url))

    def show(self, response):
        self.response, self.text, self.data, self.area = response, text(response), {}, None
        self.feed(response.text)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        name, kind = attributes.get("name"), attributes.get("type")
        if tag == "form" and attributes.get("id", "").endswith("_form"):
            self.url = attributes.get("action", self.url)
        elif tag == "select":
            self.select = name
        elif tag == "textarea":
            self.area = name
        elif tag == "option" and "selected" in attributes:
            self.data.setdefault(self.select, []).append(attributes["value"])
        elif tag == "input" and name and kind != "submit" and (kind != "checkbox" or "checked" in attributes):
            self.data.setdefault(name, []).append(attributes.get("value", "on" if kind == "checkbox" else ""))

    def handle_data(self, data):
        if self.area:
            self.data[self.area], self.area = [data.removeprefix("\n").replace("\n", "\r\n")], None

    def save(self, **typed):
        """Whether it was saved. ``limits__0__x`` is ``limits-0-x``."""
        response = self.client.post(self.url, self.data | {k.replace("__", "-"): v for k, v in typed.items()})
        assert response.status_code in (200, 302)
        self.show(response)
        return response.status_code == 302


def limits():
    return sorted(str(limit).removesuffix(" rolling") for limit in Limit.objects.all())


def test_two_operators(admin_client):
    policy = make_policy("p", "60/min")
    first, second = Tab(admin_client, policy), Tab(admin_client, policy)
    assert first.save(limits__0__amount=600)
    assert not second.save(description="<b>Mine")
    assert 'limits: ["60/min"] -> ["600/min"]' in second.text and "You changed these too" not in second.text
    assert (limits(), Policy.objects.get().description, errors(second.response)) == (["600/min"], "", {})
    assert second.save()
    assert (limits(), Policy.objects.get().description) == (["600/min"], "<b>Mine")


def test_every_field_of_a_policy_takes_the_new_value(admin_client):
    make_policy("wide", "999/s")
    full = {"description": "a\nb", "mode": "shadow", "routes": ["/a", "/b"], "per": ["ip", "team", "body:x"]}
    full |= {"cost": "names", "capped_by": "wide", "replaced_by": ["wide"], "count_refused": True}
    full |= {"show_in_headers": False, "tiers": {"pro": ["5/min bucket burst 2"]}}
    for before, after in (({}, full), (full, {})):
        tab = Tab(admin_client, make_policy("p", "1/s", **before))
        make_policy("p", "2/s", code="mine", **after)
        wanted = export_policies()
        Policy.objects.filter(name="p").update(code="rate_limit_exceeded")
        assert not tab.save(code="mine") and "You changed these too" not in tab.text
        assert tab.save()
        assert export_policies() == wanted


ADD = {"limits__TOTAL_FORMS": 3, "limits__2__amount": 1, "limits__2__period": "s", "limits__2__window": "rolling"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("meanwhile", "typed", "result", "clash"),
    [
        (["60/min", "900/hour", "5/day"], {"limits__0__amount": 70}, ["5/day", "70/min", "900/hour"], False),
        (["900/hour"], {"description": "x"}, ["900/hour"], False),
        (["900/hour"], {"limits__0__DELETE": "on"}, ["900/hour"], False),
        (["900/hour"], {"limits__0__amount": 70}, ["70/min", "900/hour"], True),
        (["800/hour", "60/min"], {"limits__0__amount": 70}, ["70/min", "800/hour"], False),
        (["800/hour", "60/min"], {"limits__0__DELETE": "on"}, ["800/hour"], False),
        (["800/hour", "60/min"], {"limits__1__DELETE": "on"}, ["60/min"], True),
        (["800/hour", "60/min"], {"limits__1__amount": 700}, ["60/min", "700/hour"], True),
        (["800/hour"], ADD, ["1/s", "800/hour"], False),
        (["1/s", "800/hour"], ADD, ["1/s", "800/hour"], False),
    ],
)
def test_limits_that_an_import_has_recreated(admin_client, meanwhile, typed, result, clash):
    tab = Tab(admin_client, make_policy("p", "60/min", "900/hour"))
    import_policies(f"[policies.p]\nlimits = {meanwhile}")
    assert tab.save(**typed) == (typed == {"limits__0__DELETE": "on"} and meanwhile == result == ["900/hour"])
    assert limits() == sorted(meanwhile)
    assert ("place of the new ones: Limits." in tab.text) == clash
    assert not tab.data or tab.save()
    assert limits() == result


def test_new_keys_for_the_same_limits_are_no_change(admin_client):
    tab = Tab(admin_client, make_policy("p", "60/min"))
    make_policy("p", "60/min")
    assert tab.save(limits__0__amount=70)
    assert limits() == ["70/min"]


def test_a_double_click_saves_once(admin_client):
    policy = make_policy("p", "60/min", "900/hour")
    for tab in (Tab(admin_client, policy), Tab(admin_client, policy)):
        assert tab.save(description="x", limits__0__DELETE="on", **ADD)
    assert (limits(), Change.objects.count()) == (["1/s", "900/hour"], 1)


def test_a_form_stays_protected_through_errors_and_further_changes(admin_client):
    tab = Tab(admin_client, make_policy("p", "60/min"))
    assert not tab.save(routes="nonsense", description="Mine") and "Nothing was saved" not in tab.text
    Limit.objects.update(amount=600)
    assert not tab.save() and "600/min" in tab.text and set(errors(tab.response)) == {"routes"}
    Policy.objects.update(mode="off", description="Theirs")
    assert not tab.save(routes="/page")
    assert '"Theirs"' in tab.text and "place of the new ones: Description." in tab.text
    assert tab.save()
    assert Policy.objects.values_list("mode", "description", "limits__amount").get() == ("off", "Mine", 600)


def test_a_confirmation_undoes_nothing_that_changed_while_it_was_asked(admin_client):
    def confirm():
        return tab.save(**confirmation(tab.response))

    tab = Tab(admin_client, make_policy("p", "60/min", routes=["/page"]))
    assert not tab.save(routes="/page\n/pgae", limits__0__amount=70) and "has changed since" not in tab.text
    Policy.objects.update(mode="shadow")
    assert not confirm() and "has changed since" in tab.text and "“/pgae”" in tab.text
    assert confirm()
    assert Policy.objects.values_list("mode", "routes", "limits__amount").get() == ("shadow", ["/page", "/pgae"], 70)


def test_a_tier(admin_client):
    group = Group.objects.create(name="paying")
    tab = Tab(admin_client, Tier.objects.create(name="pro", groups=["paying"]))
    group.name = "customers"
    group.save()
    assert not tab.save(priority=3) and '["paying"] -> ["customers"]' in tab.text
    assert tab.save()
    assert Tier.objects.values_list("groups", "priority").get() == (["customers"], 3)


@pytest.mark.parametrize("days", [(None, 2), (1, 2), (1, None)])
def test_an_override_keeps_its_expiry(admin_client, django_user_model, days):
    ann = django_user_model.objects.create(username="ann")
    before, after = (n and timezone.now().replace(microsecond=0) + timedelta(days=n) for n in days)
    tab = Tab(admin_client, Override.objects.create(subject="user:admin", action="block", expires_at=before))
    Override.objects.update(expires_at=after, subject="user:ann")
    assert not tab.save(reason="Mine") and '"user:admin" -> "user:ann"' in tab.text
    assert tab.save()
    assert Override.objects.values_list("subject", "expires_at", "reason").get() == (f"user:pk={ann.pk}", after, "Mine")


def test_the_lockout_rule_before_it_is_first_saved(admin_client):
    tab = Tab(admin_client, LockoutRule(pk=1))
    import_policies("[lockout]\nminutes = 30\ntrust_devices = true")
    assert not tab.save(max_failed_attempts=3) and "minutes locked: 15 -> 30" in tab.text
    assert tab.save()
    assert LockoutRule.objects.values_list("max_failed_attempts", "minutes", "trust_devices").get() == (3, 30, True)


def test_a_row_deleted_meanwhile_comes_back_only_when_asked(admin_client):
    tab = Tab(admin_client, make_policy("p", "60/min", "900/hour", routes=["/page"]))
    Policy.objects.all().delete()
    assert not tab.save(description="Mine", limits__1__DELETE="on")
    assert "was deleted after you opened it" in tab.text and not Policy.objects.exists()
    assert tab.save()
    assert (limits(), Policy.objects.get().description) == (["60/min"], "Mine")


def test_permissions_still_hold(client, django_user_model):
    user = django_user_model.objects.create(username="sam", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename="change_tier"))
    client.force_login(user)
    tab = Tab(client, Tier.objects.create(name="pro"))
    Tier.objects.all().delete()
    assert "Perhaps it was deleted" in text(client.post(tab.url, tab.data, follow=True))
    user.user_permissions.clear()
    assert client.post(tab.url, tab.data).status_code == 403


@pytest.mark.parametrize("opened", ["", "junk", "a:b:\x00é"])
def test_an_unreadable_hidden_field_undoes_nothing_silently(admin_client, opened):
    tab = Tab(admin_client, make_policy("p", "60/min"))
    Limit.objects.update(amount=600)
    assert not tab.save(_opened=opened) and "place of the new ones: Limits." in tab.text
    assert limits() == ["600/min"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "junk",
    [{"limits__TOTAL_FORMS": "x"}, {"limits__INITIAL_FORMS": 5}, {"limits__0__id": "x"}, {"limits__0__tier": "\x00"}],
)
def test_junk_in_a_stale_form_is_no_server_error(admin_client, junk):
    tab = Tab(admin_client, make_policy("p", "60/min"))
    Limit.objects.update(amount=600)
    assert not tab.save(description="x", **junk)
    assert limits() == ["600/min"]
