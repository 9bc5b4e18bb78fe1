import re
from datetime import timedelta
from html import unescape

import pytest
from django.contrib.auth.models import Group
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from ratelimits.models import Change, Limit, Override, Policy, Tier
from tests.helpers import make_policy, statuses
from tests.support.clients import save_anyway
from tests.support.commands import export_policies, import_policies

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("policy_site")]
POLICIES, TIERS, OVERRIDES = (f"/admin/ratelimits/{name}/" for name in ("policy", "tier", "override"))


def text(response):
    return unescape(response.content.decode())


def submit(client, url, **changes):
    """Post the page's form with some fields changed, and confirm it if asked. ``limits_0_x`` is ``limits-0-x``."""
    context = client.get(url).context
    forms = [context["adminform"].form]
    for inline in context["inline_admin_formsets"]:
        forms += [inline.formset.management_form, *inline.formset.forms]
    data = {field.html_name: field.value() for form in forms for field in form if field.value() not in (None, False)}
    data |= {field.html_name: "0" for form in forms for field in form if str(field.value()) == "0"}
    data |= {re.sub(r"^limits_(?:(\d)_)?", lambda m: m[0].replace("_", "-"), k): v for k, v in changes.items()}
    return save_anyway(client, url, data)


def edit(client, policy, **changes):
    return submit(client, f"{POLICIES}{policy.pk}/change/", **changes)


def errors(response):
    """By the name of the field beside which each stands."""
    if "adminform" not in response.context:
        return {}
    found = dict(response.context["adminform"].form.errors)
    for inline in response.context["inline_admin_formsets"]:
        found |= {row.add_prefix(name): each for row in inline.formset for name, each in row.errors.items()}
        found |= {"limits": inline.formset.non_form_errors()} if inline.formset.non_form_errors() else {}
    return {name: " ".join(messages) for name, messages in found.items()}


def act(client, action, *policies, **more):
    data = {"action": action, "_selected_action": [policy.pk for policy in policies], **more}
    return client.post(POLICIES, data, follow=True)


def test_a_new_policy_limits_and_a_raised_limit_lets_through(admin_client, client):
    fields = {"name": "page", "routes": " get /page \r\n\r\n", "limits_0_amount": 1, "limits_0_period": "1 Hour"}
    assert errors(submit(admin_client, f"{POLICIES}add/", **fields)) == {}
    assert statuses(lambda: client.get("/page"), 2) == [200, 429]
    page = text(edit(admin_client, Policy.objects.get(), limits_0_amount=2))
    assert "2 per hour" in page and "GET /page" in page
    assert statuses(lambda: client.get("/page"), 2) == [200, 429]


def test_saving_an_untouched_form_changes_nothing(admin_client):
    make_policy("wide", "99/s")
    fields = {"per": ["body:email", "team", "ip"], "cost": "names", "capped_by": "wide", "replaced_by": ["wide"]}
    policy = make_policy("p", "5/min bucket burst 2", "3 at once", tiers={"pro": ["9/month"]}, **fields)
    before = export_policies()
    assert errors(edit(admin_client, policy)) == {}
    assert (export_policies(), Change.objects.count()) == (before, 0)


@pytest.mark.parametrize(
    ("changes", "field", "words"),
    [
        ({"name": "two words"}, "name", "no spaces"),
        ({"name": "WIDE"}, "name", "only in case"),
        ({"name": "wide"}, "name", "already exists"),
        ({"routes": "/fine\napi/*"}, "routes", "api/*"),
        ({"per_values": "cookie:x"}, "per_values", "cannot be counted by this"),
        ({"cost": "os.getcwd"}, "cost", "valid choice"),
        ({"limits_0_amount": 0}, "limits-0-amount", "between 1 and"),
        ({"limits_0_amount": 101}, "limits-0-amount", "at most 100"),
        ({"limits_0_period": "fortnight"}, "limits-0-period", "not a unit"),
        ({"limits_0_window": "at once"}, "limits-0-period", "takes none"),
        ({"limits_0_burst": 2}, "limits-0-burst", "Only a bucket"),
        ({"limits_0_DELETE": "on"}, "limits", "at least one limit"),
        ({"limits_0_id": 99999}, "__all__", "Open it again"),
        (
            {"limits_TOTAL_FORMS": 2, "limits_1_amount": 1, "limits_1_period": "60s", "limits_1_window": "fixed"},
            "limits",
            "same period",
        ),
    ],
)
def test_errors_stand_beside_their_field(admin_client, changes, field, words):
    make_policy("wide", "100/min")
    policy = make_policy("p", "5/min", capped_by="wide")
    before = export_policies()
    response = edit(admin_client, policy, **changes)
    assert words in errors(response)[field]
    assert words in text(response)
    assert export_policies() == before


def test_the_wider_policy_cannot_go_below_those_it_caps(admin_client):
    wide = make_policy("wide", "100/min")
    narrow = make_policy("narrow", "50/min", capped_by="wide")
    assert "'narrow'" in errors(edit(admin_client, wide, name="wider", limits_0_amount=49))["limits-0-amount"]
    assert "leads back" in errors(edit(admin_client, wide, capped_by=narrow.pk))["capped_by"]
    assert errors(edit(admin_client, wide, name="wider", limits_0_amount=50)) == {}


def test_a_broken_row_can_be_seen_passed_turned_off_and_fixed(admin_client):
    good, broken = make_policy("good", "1/s"), make_policy("broken", "1/s", routes=["/**"])
    Policy.objects.filter(pk=broken.pk).update(routes=7, per=["gone"])
    broken.limits.update(amount=None)
    assert errors(edit(admin_client, good, limits_0_amount=2)) == {}
    assert "1 policy was changed" in text(act(admin_client, "turn_off", broken))
    assert "Nothing was changed. Policy 'broken'" in text(act(admin_client, "enforce", broken))
    assert set(errors(edit(admin_client, broken))) == {"routes", "per_values", "limits-0-amount"}
    assert errors(edit(admin_client, broken, routes="/page", per_values="", limits_0_amount=1)) == {}


def test_shadow_then_enforce(admin_client, client):
    policy = make_policy("p", "1/hour", routes=["/page"])
    act(admin_client, "shadow", policy)
    assert statuses(lambda: client.get("/page"), 2) == [200, 200]
    act(admin_client, "enforce", policy)
    assert client.get("/page").status_code == 429
    assert 'mode: "shadow" -> "enforce"' in text(admin_client.get(f"{POLICIES}{policy.pk}/history/"))


def test_a_policy_that_a_view_names_stays(admin_client):
    policy = make_policy("reports", "1/s")
    assert "A view names" in errors(edit(admin_client, policy, name="other"))["name"]
    assert "/report names the policy" in text(admin_client.post(f"{POLICIES}{policy.pk}/delete/", {"post": "yes"}))
    assert "/report names the policy" in text(act(admin_client, "delete_selected", policy, post="yes"))
    assert Policy.objects.get().name == "reports"


def test_advice(admin_client):
    policy = make_policy("p", "1/s")
    assert 'class="warning"' not in text(edit(admin_client, policy, per=[], per_values="body:email"))
    page = text(admin_client.get(f"{POLICIES}{policy.pk}/change/"))
    assert "by IP address alone" in page
    assert "only overrides for an address" in page and 'value="team"' in page and 'value="names"' in page


def test_history_shows_who_changed_what(admin_client):
    import_policies('[policies.p]\nlimits = ["5/min"]')
    import_policies('[policies.p]\nlimits = ["6/min"]')
    edit(admin_client, policy := Policy.objects.get(), limits_0_amount=7, message="<b>")
    response = admin_client.get(f"{POLICIES}{policy.pk}/history/")
    assert re.search(
        r'(?s)<td>admin</td>.*\["6/min"\] -> \["7/min"\].*Changed by import.*\["5/min"\] -> \["6/min"\]', text(response)
    )
    assert b"<b>" not in response.content and 'error message: "" -> "<b>"' in text(response)
    admin_client.post(f"{POLICIES}{policy.pk}/delete/", {"post": "yes"})
    assert re.search(r'(?s)admin.*Deleted.*limits: \["7/min"\]', text(admin_client.get("/admin/ratelimits/change/")))


def test_a_long_history_has_pages(admin_client):
    tier = Tier.objects.create(name="pro")
    Change.objects.bulk_create(Change(kind="tier", object_pk=tier.pk, values=f"priority: {n};") for n in range(101))
    first, second = (text(admin_client.get(f"{TIERS}{tier.pk}/history/{query}")) for query in ("", "?p=2"))
    assert "priority: 100;" in first and "?p=2" in first and "priority: 0;" not in first
    assert "priority: 0;" in second


def preview(client, content, **more):
    return client.post(f"{POLICIES}import/", {"file": SimpleUploadedFile("p.toml", content), **more})


def apply(client, previewed):
    data = {"text": previewed.context["form"]["text"].value(), "apply": previewed.context["digest"]}
    return client.post(f"{POLICIES}import/", data, follow=True)


def test_import_with_a_preview_and_export(admin_client, admin_user):
    make_policy("p", "5/min")
    previewed = preview(admin_client, b'\xef\xbb\xbf[policies.p]\r\nlimits = ["6/min"]')
    assert '["5/min"] -> ["6/min"]' in text(previewed)
    assert Limit.objects.get().amount == 5
    assert "Imported: 1 change." in text(apply(admin_client, previewed))
    assert Change.objects.get().user_pk == str(admin_user.pk)
    assert '"6/min"' in text(admin_client.get(f"{POLICIES}export/"))
    assert "limits = '0/s'" in text(preview(admin_client, b'[policies.p]\nlimits = ["0/s"]'))


def test_a_file_too_large_for_the_form_is_refused_at_the_preview(admin_client, settings):
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE = 5000
    assert "too large for a form" in text(preview(admin_client, b"#" * 5000))


def test_a_stale_preview_is_not_applied(admin_client):
    previewed = preview(admin_client, b'[policies.p]\nlimits = ["6/min"]')
    make_policy("p", "9/min")
    assert "changed since the preview" in text(apply(admin_client, previewed))
    assert Limit.objects.get().amount == 9


def test_the_empty_list_offers_the_starter_file(admin_client):
    assert "import/?starter" in text(admin_client.get(POLICIES))
    starter = admin_client.get(f"{POLICIES}import/?starter").context["form"]["text"].value()
    assert "import/?starter" not in text(apply(admin_client, preview(admin_client, starter.encode())))
    assert Policy.objects.exists()


def test_permissions(staff):
    policy = make_policy("p", "5/min")
    override = Override.objects.create(subject="ip:203.0.113.5", action="block")
    assert staff().get(f"{POLICIES}export/").status_code == 403
    viewer = staff("view_policy", "view_override")
    assert viewer.get(f"{POLICIES}import/").status_code == 403
    assert "Rolling" in text(viewer.get(f"{POLICIES}{policy.pk}/change/"))
    assert "ip:203.0.113.5" in text(viewer.get(f"{OVERRIDES}{override.pk}/change/"))
    act(viewer, "turn_off", policy)
    assert Policy.objects.get().mode == "enforce"
    editor = staff("change_policy")
    edit(editor, policy, limits_0_amount=6)
    assert Limit.objects.get().amount == 6
    response = preview(editor, b"[tiers.t]\n[lockout]\nminutes = 1", prune="on")
    assert "lack: add_tier, change_lockoutrule, delete_policy." in text(response)


def test_tiers(admin_client):
    Group.objects.create(name="paying")
    assert errors(submit(admin_client, f"{TIERS}add/", name="pro", groups=["paying"])) == {}
    assert "only in case" in errors(submit(admin_client, f"{TIERS}add/", name="PRO"))["name"]
    Group.objects.all().delete()
    submit(admin_client, f"{TIERS}{Tier.objects.get().pk}/change/", priority=3)
    assert Tier.objects.values_list("groups", "priority").get() == (["paying"], 3)


def test_overrides_show_and_find_users_by_name(admin_client, django_user_model):
    alice = django_user_model.objects.create(username="alice", email="a@example.com")
    Override.objects.create(subject="team:boss@example.org", action="block")
    assert "user:alice" in text(submit(admin_client, f"{OVERRIDES}add/", subject="user:Alice", action="exempt"))
    override = Override.objects.get(subject=f"user:pk={alice.pk}")
    assert 'value="user:alice"' in text(admin_client.get(f"{OVERRIDES}{override.pk}/change/"))
    for term in ("ali", "user:alice", "a@example.com", "team:boss@example.org"):
        assert admin_client.get(OVERRIDES, {"q": term}).context["cl"].result_count == 1
    assert "user:alice" in text(admin_client.get("/admin/ratelimits/change/"))


def test_an_overrides_pages_name_the_user(admin_client, django_user_model):
    django_user_model.objects.create(username="<i>alice")
    override = Override.objects.create(subject="user:admin", action="block")
    own = f"{OVERRIDES}{override.pk}"
    saved = submit(admin_client, f"{own}/change/", subject="user:<i>alice")
    assert "user:<i>alice: block</a>” was changed" in text(saved)
    pages = [f"{own}/change/", f"{own}/history/", f"{own}/delete/", "/admin/", "/admin/ratelimits/change/"]
    for html in [saved.text, *(admin_client.get(page).text for page in pages)]:
        assert "user:&lt;i&gt;alice" in html and "user:pk=" not in html and "<i>" not in html
    endless = submit(admin_client, f"{own}/change/", subject="user:pk=" + "9" * 30)
    assert "No user" in errors(endless)["subject"]


@pytest.mark.parametrize("in_bulk", [False, True])
def test_what_goes_with_a_deleted_policy_is_in_the_history(admin_client, admin_user, in_bulk):
    policy = make_policy("p", "1/s")
    make_policy("wide", "9/s", replaced_by=["p"])
    Override.objects.create(subject="203.0.113.5", action="block", policy=policy)
    if in_bulk:
        act(admin_client, "delete_selected", policy, post="yes")
    else:
        admin_client.post(f"{POLICIES}{policy.pk}/delete/", {"post": "yes"})
    assert dict(Change.objects.filter(user_pk=admin_user.pk).values_list("name", "values")) == {
        "p": 'name: "p"\nlimits: ["1/s"]',
        "wide": 'replaced_by: ["p"] -> []',
        "ip:203.0.113.5: block": 'subject: "ip:203.0.113.5"\naction: "block"\npolicy: "p"',
    }


def test_the_tabs_show_only_to_those_who_may_open_them(staff):
    assert "Look up a caller" not in text(staff("view_override").get(OVERRIDES))
    assert "Look up a caller" in text(staff("view_override", "view_policy").get(OVERRIDES))


def test_saving_an_untouched_override_leaves_no_history(admin_client):
    end = timezone.now().replace(microsecond=5) + timedelta(days=1)
    override = Override.objects.create(subject="user:admin", action="exempt", expires_at=end)
    typed = dict(zip(("expires_at_0", "expires_at_1"), f"{timezone.localtime(end):%F %T}".split(), strict=True))
    assert errors(submit(admin_client, f"{OVERRIDES}{override.pk}/change/", **typed)) == {}
    assert not Change.objects.exists()


def test_the_last_day_of_the_calendar_is_no_expiry(admin_client, settings):
    settings.TIME_ZONE = "America/Chicago"
    never = {"expires_at_0": "9999-12-31", "expires_at_1": "23:59"}
    response = submit(admin_client, f"{OVERRIDES}add/", subject="203.0.113.5", action="block", **never)
    assert "leave it empty" in errors(response)["expires_at"]


def test_override_expiry(admin_client):
    past = {"expires_at_0": "2001-01-01", "expires_at_1": "10:00"}
    response = submit(admin_client, f"{OVERRIDES}add/", subject="203.0.113.5", action="block", **past)
    assert "has passed" in errors(response)["expires_at"]
    for hours in (-1, 1, 2):
        Override.objects.create(subject="ip:::2", action="block", expires_at=timezone.now() + timedelta(hours=hours))
    assert [admin_client.get(OVERRIDES, {"expired": v}).context["cl"].result_count for v in ("yes", "no")] == [1, 2]


def test_an_override_that_cannot_reach_an_early_policy_says_so(admin_client):
    early, url = make_policy("early", "1/s", per=["ip"]), f"{OVERRIDES}add/"
    assert admin_client.post(url, {"subject": "203.0.113.5", "action": "exempt"}).status_code == 302
    assert "does not reach early" in text(admin_client.post(url, {"subject": "user:admin", "action": "exempt"}))
    submit(admin_client, url, subject="user:admin", action="block", policy=early.pk)
    assert "No effect: early" in text(admin_client.get(OVERRIDES))


@pytest.mark.slow
@pytest.mark.parametrize("url", [POLICIES, TIERS, OVERRIDES, "/admin/ratelimits/change/"])
def test_lists_make_a_constant_number_of_queries(admin_client, django_user_model, url):
    def queries_after_adding(numbers):
        for n in numbers:
            import_policies(f'[tiers.t{n}]\n[policies.p{n}]\nlimits = ["1/s"]\ntiers.t{n} = ["2/s"]')
            user = django_user_model.objects.create(username=f"u{n}")
            Override.objects.create(subject=f"user:{user}", action="exempt", policy=Policy.objects.last())
        admin_client.get(url)
        with CaptureQueriesContext(connection) as queries:
            assert admin_client.get(url).status_code == 200
        return len(queries)

    assert queries_after_adding([0]) == queries_after_adding(range(1, 6))


@pytest.mark.parametrize("page", ["policy/", "policy/add/", "policy/import/", "tier/add/", "override/", "change/"])
def test_pages_on_a_custom_site_need_no_inline_script_or_style(admin_client, second_admin_site, page):
    make_policy("p", "1/s", description="<script>alert(1)</script>")
    html = admin_client.get(f"/staff/ratelimits/{page}").content.decode()
    assert "/staff/ratelimits/policy/" in html and '"/admin/' not in html
    assert not re.search(r"<style| style=| on[a-z]+=|<script(?![^>]* src=)", html)


def test_every_field_has_help(admin_client):
    for url in (POLICIES, TIERS, OVERRIDES):
        context = admin_client.get(f"{url}add/").context
        forms = [context["adminform"].form, *(inline.formset.form() for inline in context["inline_admin_formsets"])]
        assert [field.name for form in forms for field in form if not field.help_text] == []


def test_a_posted_policy_key_that_is_no_number_is_a_form_error(admin_client):
    fields = {"subject": "ip:203.0.113.5", "action": "block", "policy": "abc"}
    assert set(errors(submit(admin_client, "/admin/ratelimits/override/add/", **fields))) == {"policy"}


def test_a_policy_and_its_limits_change_together(admin_client):
    make_policy("wide", "100/min")
    policy = make_policy("p", "5/min", "50/hour", capped_by="wide")
    assert errors(edit(admin_client, policy, capped_by="", limits_0_amount=500)) == {}
    assert errors(edit(admin_client, policy, limits_0_period="hour", limits_1_period="min")) == {}
    narrow = make_policy("narrow", "1/min")
    assert errors(edit(admin_client, policy, capped_by=narrow.pk, limits_0_amount=60, limits_1_amount=1)) == {}


@pytest.mark.parametrize(
    ("url", "fields"),
    [
        (POLICIES, {"name": "wide", "routes": "x", "mode": "x", "limits_0_amount": "x", "limits_0_period": "min"}),
        (POLICIES, {"name": "", "code": "", "limits_0_amount": 1, "limits_0_period": "s", "limits_0_window": "x"}),
        (TIERS, {"name": "", "priority": "x"}),
        (OVERRIDES, {"subject": "", "action": "rate", "rate": "x" * 300}),
    ],
)
def test_a_mistake_is_told_once(admin_client, url, fields):
    make_policy("wide", "100/min")
    response = submit(admin_client, f"{url}add/", **fields)
    assert [len(each) for each in response.context["errors"]] == [1] * len(errors(response)) != []
    assert "Use letters" not in text(response)
