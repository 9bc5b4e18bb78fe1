"""What a save will do: the admin names it and asks, and the commands name it and go on."""

import re
from datetime import timedelta
from html import unescape

import pytest
from django.contrib import admin
from django.contrib.auth.models import Group
from django.urls import path
from django.utils import timezone
from django.utils.html import strip_tags

from ratelimits import Plan
from ratelimits.models import Change, Override, Policy, Tier
from tests.helpers import make_policy
from tests.support import billing
from tests.support.clients import asked, confirmation, save_anyway, url
from tests.support.commands import import_policies, run
from tests.support.urlconfs import urlconf

pytestmark = pytest.mark.usefixtures("console_site")
POLICY = {"name": "p", "mode": "enforce", "per": "user_or_ip", "who": "anyone", "counts": "requests", "code": "c"}
POLICY |= {"on_outage": "local", "limits-TOTAL_FORMS": 1, "limits-INITIAL_FORMS": 0}
POLICY |= {"limits-0-amount": 5, "limits-0-period": "min", "limits-0-window": "rolling"}


def page_of(row):
    return f"{url(f'{row._meta.model_name}_changelist')}{row.pk}/change/"


def words(response):
    return " ".join(unescape(strip_tags(response.text)).split())


def changes_in(effects):
    """Each effect's direction, policy, old amount and new amount, or the effect itself if it names no such change."""
    found = [re.search(r"(lowers|raises) .* under (.+) from ([\d,]+) .* to ([\d,]+) ", effect) for effect in effects]
    return [match.groups() if match else effect for match, effect in zip(found, effects, strict=True)]


def edited(policy, **changes):
    return POLICY | {"limits-INITIAL_FORMS": 1, "limits-0-id": policy.limits.get().pk} | changes


# Policies


@pytest.mark.parametrize(
    ("route", "advice"),
    [
        ("/api/itmes", "Did you mean “/api/items”?"),
        ("GET /apl/**", "Did you mean “GET /api/**”?"),
        ("/api/", "Did you mean “/api/**”?"),
        ("/api/serch", "Did you mean “/api/export”?"),  # Not /search: the start of the path is right.
        ("view:login", "Did you mean “view:admin:login”?"),
        ("view:zzzz", ""),
        ("/search,/health", "several routes"),
        ("/api/items/:id", "Did you mean “/api/items/{id}”?"),
        ("DELETE /api/items", "That URL answers only GET, POST."),
        ("/static/:file", "Did you mean “/static/{path}”?"),  # The URL's argument accepts ":file" as text.
    ],
)
def test_a_route_that_matches_no_url(admin_client, capsys, route, advice):
    form = POLICY | {"routes": f"/health\n{route}"}
    [effect] = asked(admin_client.post(url("policy_add"), form))
    assert f"“{route}” of policy p matches no URL" in effect and advice in effect
    assert ("Did you mean" in effect) == ("Did you mean" in advice)
    assert not Policy.objects.exists() and not Change.objects.exists()

    assert "Imported: 1 change" in import_policies(
        f'policies.p = {{ limits = "1/s", routes = ["/health", "{route}"] }}'
    )
    assert capsys.readouterr().err == f"Warning: {effect}\n"
    make_policy("contact", "1/s"), make_policy("export", "1/s")  # The site's views name these.
    assert effect in run("check")


@pytest.mark.parametrize(
    ("changes", "asks"),
    [
        ({}, True),
        ({"routes": "/back-office/ratelimits/**", "who": "signed_in", "counts": "successes"}, True),
        ({"limits-0-amount": 60}, False),
        ({"limits-0-period": "s"}, False),
        ({"exclude": "/back-office/**"}, False),
        ({"routes": "view:admin:login"}, False),
        ({"mode": "shadow"}, False),
        ({"who": "anonymous"}, False),
        ({"per": "api_key"}, False),
        ({"counts": "failures"}, False),
    ],
)
def test_a_limit_that_would_keep_staff_out_of_the_admin(admin_client, changes, asks):
    response = admin_client.post(url("policy_add"), POLICY | {"routes": "/**"} | changes)
    assert ["5 per minute in the admin" in effect for effect in asked(response)] == [True] * asks
    assert Policy.objects.exists() != asks


def test_an_effect_is_confirmed_once_and_then_stays_on_the_page(admin_client):
    save_anyway(admin_client, url("policy_add"), POLICY | {"routes": "/serch"})
    policy = Policy.objects.get()
    assert "Did you mean “/search”?" in words(admin_client.get(page_of(policy)))
    assert admin_client.post(page_of(policy), edited(policy, name="renamed", routes="/serch")).status_code == 302
    assert len(asked(admin_client.post(page_of(policy), edited(policy, routes="/serch\n/helth")))) == 1


def test_a_confirmation_holds_only_for_the_effects_that_were_shown(admin_client):
    shown = admin_client.post(url("policy_add"), POLICY | {"routes": "/serch"})
    confirmed = POLICY | confirmation(shown)
    assert asked(admin_client.post(url("policy_add"), confirmed | {"routes": "/helth"}))
    assert admin_client.post(url("policy_add"), confirmed | {"routes": "/serch"}).status_code == 302


@pytest.mark.parametrize(
    ("fields", "nothing"),
    [({}, True), ({"routes": "/search", "exclude": "/**"}, True), ({"name": "export"}, False)],
)
def test_a_policy_that_covers_nothing(admin_client, fields, nothing):
    effects = asked(admin_client.post(url("policy_add"), POLICY | fields))
    assert ["covers no URL" in each for each in effects] == [True] * nothing


def test_a_policy_for_the_whole_of_a_new_site_limits_its_unknown_paths(admin_client, client, settings):
    settings.ROOT_URLCONF = urlconf(path("admin/", admin.site.urls))
    saved = admin_client.post(url("policy_add"), POLICY | {"routes": "/**", "exclude": "/admin/**"})
    assert saved.status_code == 302
    assert "It limits requests to any path" in words(admin_client.get(page_of(Policy.objects.get(name="p"))))
    assert [client.get("/").status_code for _ in range(6)][-1] == 429


def test_a_url_part_that_no_url_has(admin_client):
    [effect] = asked(admin_client.post(url("policy_add"), POLICY | {"routes": "/search", "per_values": "url: id"}))
    assert re.search("url:id.*IP address", effect)


def test_a_tier_row_that_drops_the_daily_limit(admin_client, capsys):
    rows = {"limits-TOTAL_FORMS": 3, "limits-2-tier": Tier.objects.create(name="pro").pk}
    for row, period in ((1, "day"), (2, "min")):
        rows |= {f"limits-{row}-amount": 900, f"limits-{row}-period": period, f"limits-{row}-window": "rolling"}
    [effect] = asked(admin_client.post(url("policy_add"), POLICY | rows | {"routes": "/search"}))
    assert "tier pro is not held to 900 per day" in effect
    file = 'policies.p = { routes = "/search", limits = ["5/min", "900/day"], tiers.pro = "%s" }'
    for rate, warning in (("unlimited", ""), ("900/min", f"Warning: {effect}\n"), ("800/min", "")):
        import_policies(file % rate)
        assert capsys.readouterr().err == warning


def test_a_policy_that_stops_being_enforced_lifts_its_blocks(admin_client):
    policy = make_policy("p", "5/min", routes=["/search"])
    Override.objects.create(subject="203.0.113.5", action="block", policy=policy)
    [effect] = asked(admin_client.post(page_of(policy), edited(policy, routes="/search", mode="shadow")))
    assert "the 1 block under it blocks nothing" in effect
    action = {"action": "turn_off", "_selected_action": policy.pk}
    question = admin_client.post(url("policy_changelist"), action)
    assert asked(question) == [effect]
    assert Policy.objects.get().mode == "enforce" and not Change.objects.exists()
    admin_client.post(url("policy_changelist"), action | confirmation(question))
    assert Policy.objects.get().mode == "off"


def test_the_preview_of_an_import_names_the_effects(admin_client):
    Group.objects.create(name="paying")
    file = 'tiers.pro.groups = ["payng"]\npolicies.p = { routes = "/serch", limits = "1/s" }'
    preview = admin_client.post(url("policy_import"), {"text": file})
    assert "Did you mean “/search”?" in preview.text and "Did you mean “paying”?" in preview.text
    admin_client.post(url("policy_import"), {"text": file, "apply": preview.context["digest"]})
    assert Policy.objects.exists()


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        (
            {"routes": ["/search", "POST /api/items"], "per": ["ip", "body:email"], "who": "anonymous"},
            "POST /api/items and /search.*per IP address and email.*anonymous",
        ),
        (
            {"routes": ["/back-office/**"], "per": [], "counts": "failures", "mode": "shadow"},
            "pages of the admin.*all callers together.*only failed",
        ),
        (
            {"routes": ["POST /back-office/login"], "per": ["user"]},
            "POST /back-office/login/.*per user.*no user",
        ),
        ({"routes": ["/**"], "mode": "off"}, "It is off"),
    ],
)
def test_the_page_says_who_is_counted_where_and_shows_no_json(staff, fields, pattern):
    policy = make_policy("p", "5/min", **fields)
    assert re.search(pattern, words(staff("change_policy").get(page_of(policy))))
    read_only = words(staff("view_policy").get(page_of(policy)))
    assert re.search(pattern, read_only) and "[" not in read_only and fields["routes"][0] in read_only


@pytest.mark.parametrize(
    ("typed", "error"),
    [
        ({"routes": "api/items"}, "Did you mean '/api/items'?"),
        ({"routes": "POST login"}, "Did you mean 'POST /login'?"),
        ({"routes": "GTE /search"}, "'GTE' is not an HTTP method"),
        ({"routes": "/search /health"}, "several routes"),
        ({"per_values": "email"}, "starts with body:"),
        ({"name": "taken"}, "already exists"),
    ],
)
def test_an_error_names_the_mistake(admin_client, typed, error):
    make_policy("taken", "1/s")
    page = words(admin_client.post(url("policy_add"), POLICY | typed))
    assert error in page and "Use letters" not in page


def test_the_list_shows_the_urls_whose_views_name_a_policy(admin_client):
    make_policy("export", "1/s", routes=["/search"])
    assert "<div>/search</div><div>/api/export" in admin_client.get(url("policy_changelist")).text


def test_a_limits_row_has_no_button_that_deletes_its_tier(admin_client):
    page = admin_client.get(url("policy_add")).text
    assert "add_id_limits-0-tier" in page and "delete_id_limits-0-tier" not in page


# Tiers


def test_a_tiers_limit_that_another_policy_holds_down(admin_client, capsys):
    make_policy("global", "100/min", routes=["/api/**"], tiers={"pro": ["1200/min"]})
    form = POLICY | {"routes": "/api/items", "limits-TOTAL_FORMS": 2, "limits-1-tier": Tier.objects.get().pk}
    form |= {"limits-1-amount": 5000, "limits-1-period": "min", "limits-1-window": "rolling"}
    [effect] = asked(admin_client.post(url("policy_add"), form))
    assert re.search("pro 5,000.*global.*only 1,200", effect)
    assert admin_client.post(url("policy_add"), form | {"limits-1-amount": 1200}).status_code == 302

    lowered = 'tiers.pro = {}\npolicies.global = { limits = "100/min", routes = "/api/**", description = "%s" }'
    import_policies(lowered % "first")
    assert "allows that tier only 100 per minute" in capsys.readouterr().err
    import_policies(lowered % "second")
    assert "allows that tier" not in capsys.readouterr().err


def test_a_tiers_group_that_is_deleted(admin_client, staff):
    group, tier = Group.objects.create(name="paying"), Tier.objects.create(name="pro", groups=["paying"])
    selected = {"action": "delete_selected", "_selected_action": group.pk}
    for page in (
        admin_client.get(f"/back-office/auth/group/{group.pk}/delete/"),
        admin_client.post("/back-office/auth/group/", selected),
    ):
        assert "tier pro" in page.text and "Yes, I" in page.text
    group.delete()
    [effect] = asked(admin_client.post(page_of(tier), {"name": "pro", "groups": "paying", "priority": 1}))
    assert "“paying”, which does not exist" in effect
    for page in (url("tier_changelist"), page_of(tier)):
        assert "paying (no such group)" in staff("view_tier").get(page).text


# Overrides


@pytest.fixture(params=["form", "console", "command"])
def effects_of(request, admin_client, alice_client):
    """Adds an override in each of the three ways, and returns the effects that were named."""
    make_policy("global", "1200/min", routes=["/**"])
    make_policy("codes", "15/min", routes=["/api/items"])

    def add(subject, action, **fields):
        before = list(Override.objects.all())
        if request.param == "command":
            options = [f"--{name}={value}" for name, value in fields.items()]
            return run("override", subject, *options, *([] if action in fields else [f"--{action}"])).splitlines()[1:]
        path = url("set_override")
        if request.param == "form":
            path, models = url("override_add"), {"policy": Policy, "tier": Tier}
            fields |= {key: models[key].objects.get(name=fields[key]).pk for key in models.keys() & fields}
        data = {"subject": subject, "action": action, **fields}
        if effects := asked(admin_client.post(path, data)):
            assert list(Override.objects.all()) == before
            save_anyway(admin_client, path, data)
        assert list(Override.objects.all()) != before
        return effects

    add.way = request.param
    return add


def test_an_override_that_does_what_it_says_is_saved_at_once(effects_of):
    assert effects_of("alice", "rate", rate="100/min", policy="codes") == []
    assert effects_of("alice@example.com", "block") == []
    assert effects_of("203.0.113.5", "block") == []
    assert effects_of("team:other", "exempt") == []


@pytest.mark.parametrize("subject", ["alice", "team:acme", "203.0.113.0/24"])
def test_a_rate_with_no_policy(effects_of, subject):
    scope, *changes = changes_in(effects_of(subject, "rate", rate="100/min"))
    assert "all policies" in scope
    assert changes == [("lowers", "global", "1,200", "100"), ("raises", "codes", "15", "100")]


def test_a_rate_is_compared_with_the_callers_tier(effects_of, alice):
    make_policy("codes", "15/min", routes=["/api/items"], tiers={"pro": ["500/min"]})
    Tier.objects.update(groups=["paying"])
    alice.groups.add(Group.objects.create(name="paying"))
    for subject, name in (("alice", "codes"), ("203.0.113.5", "codes (for tier pro)")):
        effects = effects_of(subject, "rate", rate="100/min", policy="codes")
        assert changes_in(effects) == [("lowers", name, "500", "100")]


@pytest.mark.parametrize("per", [["team"], ["team", "user"]])
def test_an_override_is_compared_with_the_teams_plan(effects_of, settings, monkeypatch, per):
    settings.RATELIMITS = settings.RATELIMITS | {"PLANS": billing.PLANS}
    plans = {"acme": Plan("pro"), "initech": Plan("pro"), "globex": Plan(limits={"codes": ["900/min"]})}
    monkeypatch.setattr(billing, "subscriptions", plans)
    make_policy("codes", "15/min", routes=["/api/items"], per=per, tiers={"pro": ["500/min"]})
    make_policy("other", "9/min", routes=["/search"], per=per, tiers={"basic": ["9/min"]})
    for team, amount in {"team:acme": "500", "team:globex": "900"}.items():
        effects = effects_of(team, "rate", rate="100/min", policy="codes")
        assert changes_in(effects) == [("lowers", "codes", amount, "100")]
    assert changes_in(effects_of("team:initech", "tier", tier="basic")) == [("lowers", "codes", "500", "15")]
    assert effects_of("team:free", "rate", rate="100/min", policy="codes") == []


def test_a_rate_that_drops_the_daily_limit(effects_of):
    make_policy("codes", "15/min", "99/day", routes=["/api/items"])
    [effect] = effects_of("alice", "rate", rate="20/min", policy="codes")
    assert "(15 per minute, 99 per day) with 20 per minute" in effect


@pytest.mark.parametrize("rate", ["5000/min", "unlimited"])
def test_a_raise_that_a_wider_policy_still_caps(effects_of, rate):
    [effect] = effects_of("alice", "rate", rate=rate, policy="codes")
    assert re.search("global.*only 1,200", effect)
    assert effects_of("alice", "rate", rate=rate, policy="global") == []


def test_a_tier_with_no_limits(effects_of):
    Tier.objects.create(name="pro")
    assert "has limits for tier pro" in effects_of("alice", "tier", tier="pro")[0]


@pytest.mark.parametrize("mode", ["shadow", "off"])
def test_a_block_under_a_policy_that_is_not_enforced(effects_of, admin_client, mode):
    make_policy("trial", "1/s", routes=["/**"], mode=mode)
    [effect] = effects_of("127.0.0.1", "block", policy="trial")
    assert effect.startswith("No effect: policy trial") and effect in admin_client.get(url("override_changelist")).text


def test_a_second_block(effects_of):
    effects_of("203.0.113.5", "block")
    [effect] = effects_of("203.0.113.5", "block", reason="again")
    assert ("is already blocked" if effects_of.way == "form" else "It replaces") in effect
    assert "is already blocked under all policies" in effects_of("203.0.113.5", "block", policy="codes")[0]
    assert "already" not in str(effects_of("203.0.113.5/31", "block", policy="codes"))


def test_a_rate_for_a_blocked_user(effects_of, admin_client):
    effects_of("alice", "block")
    [effect] = effects_of("alice", "rate", rate="100/min", policy="codes")
    assert re.search("comes first.*blocked", effect)
    assert f"No{effect}" in words(admin_client.get(url("override_changelist")))


@pytest.mark.parametrize("policy", [{}, {"policy": "global"}])
def test_a_block_that_covers_the_operator(effects_of, client, policy):
    assert effects_of("127.0.0.1", "block", policy="codes") == []
    [effect] = effects_of("127.0.0.0/8", "block", **policy)
    assert re.search("admin.*sign-in page", effect)
    assert ("your own address, 127.0.0.1" in effect) == (effects_of.way != "command")
    assert client.get("/back-office/login/").status_code == 403


def test_a_block_under_a_policy_for_the_admins_sign_in_names_only_that_page(effects_of):
    make_policy("sign-in", "5/min", routes=["POST view:admin:login"])
    [effect] = effects_of("127.0.0.0/8", "block", policy="sign-in")
    assert ": POST /back-office/login/ will answer" in effect and effect.endswith("403.")


@pytest.mark.parametrize("page", ["override_add", "set_override"])
@pytest.mark.parametrize("typed", ["203.0.113.999", "203.0.113.*", "203.0.113.1-203.0.113.9"])
def test_a_mistyped_address_is_not_taken_for_a_name(admin_client, page, typed):
    assert "is not an address or a range" in admin_client.post(url(page), {"subject": typed, "action": "block"}).text


def test_staff_who_block_themselves_hear_that_they_cannot_undo_it(staff):
    [effect] = asked(staff("add_override").post(url("override_add"), {"subject": "sam", "action": "block"}))
    assert "your own account" in effect and "not be able to undo it" in effect


def test_staff_with_only_the_override_permissions(staff, clock):
    policy, client = make_policy("api", "1/s", routes=["/api/**"]), staff("add_override", "change_override")
    assert f'<option value="{policy.pk}">api</option>' in client.get(url("override_add")).text
    block = {"subject": "203.0.113.5", "action": "block", "policy": policy.pk}
    client.post(url("override_add"), block | {"lasts": "1h"})
    row = Override.objects.get()
    assert row.expires_at == timezone.now() + timedelta(hours=1)
    client.post(page_of(row), block | {"lasts": "1d", "expires_at_0": "2030-01-01", "expires_at_1": "13:00"})
    assert Override.objects.get().expires_at == timezone.now() + timedelta(days=1)
    save_anyway(staff("add_override"), url("set_override"), block | {"policy": "api", "until": "7 days"})
    assert Override.objects.first().expires_at == timezone.now() + timedelta(days=7)


def test_the_override_of_a_deleted_user_can_be_edited(admin_client, alice):
    row = Override.objects.create(subject="user:alice", action="block")
    alice.delete()
    assert "this user has been deleted" in admin_client.get(url("override_changelist")).text
    admin_client.post(page_of(row), {"subject": row.subject, "action": "exempt", "reason": "Gone"})
    assert Override.objects.values_list("subject", "action", "reason").get() == (row.subject, "exempt", "Gone")


def test_expiry_names_its_time_zone(admin_client, settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    for page in (url("override_add"), url("usage") + "?q=admin"):
        assert "Asia/Tokyo" in admin_client.get(page).text
