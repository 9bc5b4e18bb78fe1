"""What happens on a site with two firms, each of whose first user is called ann. It prints what it saw, as JSON."""

import json
import re
from contextlib import suppress
from io import StringIO

from asgiref.sync import async_to_sync
from django.conf import settings
from django.contrib.auth.models import Group, User
from django.core.management import call_command
from django.db import connection
from django.test import AsyncClient, Client, override_settings
from django_tenants.utils import schema_context

from ratelimits import RateLimited, charge, grant, peek
from ratelimits.lockout import lock_status
from ratelimits.models import Change, Override, Policy, SignInEvent, Tier, UsageRecord
from tests.helpers import make_policy
from tests.support.firms.models import Domain, Firm
from tests.support.lockout import basic_header

FIRMS = ("acme", "bolt")


def team(request):
    return request.headers.get("X-Team")


def set_up():
    with connection.schema_editor() as editor:
        editor.create_model(Firm)
        editor.create_model(Domain)
    call_command("migrate_schemas", shared=True, verbosity=0)
    for name in FIRMS:
        (firm := Firm(schema_name=name)).save(verbosity=0)
        Domain.objects.create(domain=name, tenant=firm)
        with schema_context(name):
            if not User.objects.exists():
                User.objects.create_user("ann", password="right", is_staff=True, is_superuser=True)
    for schema in ["public"] if "ratelimits" in settings.SHARED_APPS else FIRMS:
        with schema_context(schema):
            make_policy("api", "2/hour", routes=["POST /basic/"], per=["user"], tiers={"pro": ["4/hour"]})
            make_policy("team", "1/month", routes=["GET /basic/"], per=["team"])
            make_policy("keys", "1/hour", routes=["/api/key"], per=["api_key"])
            Tier.objects.update(groups=["pro"])


def send(firm, password="right", method="get", **headers):
    headers |= basic_header("ann", password) | {"Host": firm}
    return getattr(Client(), method)("/basic/", headers=headers)


def command(firm, *arguments):
    with schema_context(firm):
        call_command("ratelimits", *arguments, stdout=(out := StringIO()))
    return out.getvalue()


def admin_of(firm):
    client = Client(headers={"Host": firm})
    with schema_context(firm):
        client.force_login(User.objects.get())
    return client


def limits():
    return [send(firm, method="post").get("X-RateLimit-Limit") for firm in FIRMS]


@override_settings(ROOT_URLCONF="tests.support.ninja_site")
def with_key(*firms):
    return [Client().get("/api/key", headers={"Host": firm, "X-Key": "one"}).status_code for firm in firms]


def in_subfolders():
    set_up()
    Firm(schema_name="public").save(verbosity=0)
    make_policy("old", "1/hour", routes=["/old/**"], per=["ip"])
    make_policy("bolt", "7/hour", routes=["/firms/bolt/token"], per=["ip"])
    client = Client(headers=basic_header("ann", "right"))
    unknown = ["/other/acme/old/a", "/firms/acme/old/a", "/firms/acme/old/a", "/firms/acme/new/a"]
    seen = {
        "a view": [client.post(f"/firms/{firm}/basic/").status_code for firm in ("acme", "acme", "acme", "bolt")],
        "unknown paths": [client.get(path).status_code for path in unknown],
        "one tenant's path": [client.post(f"/firms/{firm}/token/").get("X-RateLimit-Limit") for firm in FIRMS],
    }
    print(json.dumps(seen))


def quotas():
    set_up()
    long_name = "a-name-so-long-that-it-may-be-a-secret"
    for schema in ["public"] if "ratelimits" in settings.SHARED_APPS else FIRMS:
        with schema_context(schema):
            make_policy("tokens", "100/month", per=["team"])
    for firm, cost in zip(FIRMS, (10, 20), strict=True):
        with schema_context(firm):
            charge("tokens", key="red", cost=cost)
            charge("tokens", key=long_name, cost=cost - 1)
            grant("tokens", key="red", amount=cost, id="order-1")
    seen = {}
    for firm in FIRMS:
        rows = command(firm, "usage", "--policy", "tokens", "--csv").splitlines()[1:]
        with schema_context(firm):
            seen[firm] = {
                "rows": [re.sub(r"#[\w-]+", "#", row).split(",")[:3] for row in rows],
                "policy": sorted(record.used for record in UsageRecord.objects.for_policy("tokens")),
                "key": [record.used for record in UsageRecord.objects.for_key("tokens", "red")],
                "limit": peek("tokens", key="red").limit,
            }
    assert "Did you mean" not in command("acme", "usage", "team:red~bolt")
    assert "Did you mean team:red?" in command("acme", "usage", "team:RED")
    print(json.dumps(seen))


def admin_lists():
    """Each firm gives its own name as every reason, so that a page shows whose rows it has."""
    set_up()
    admins = {firm: admin_of(firm) for firm in FIRMS}
    for firm in FIRMS:
        command(firm, "override", "api_key:one", "--exempt", "--reason", f"key of {firm}")
        with schema_context(firm):
            Override.objects.create(subject="user:ann", action="exempt", reason=f"user of {firm}")
            grant("team", key=f"team-of-{firm}", amount=1, reason=f"grant of {firm}")
            charge("team", key=f"team-of-{firm}")
        admins[firm].post("/admin/ratelimits/policy/reset/", {"q": f"team:team-of-{firm}"})
        send(firm, "wrong")
        command(firm, "unlock", "ann")
        send(firm, "wrong")
    command("bolt", "override", "192.0.2.1", "--block")

    def shown(page):
        text = admins["acme"].get(f"/admin/ratelimits/{page}").text
        return sorted(set(re.findall(r"(?:\w+.of.|\d~)(?:acme|bolt)|192\.0\.2\.1", text)))

    policy = Policy.objects.get(name="team")
    seen = {page: shown(page) for page in ("override/", "change/", "signincounter/")}
    seen["the policy's history"] = shown(f"policy/{policy.pk}/history/")
    seen["by code"] = "Command or code" in admins["acme"].get("/admin/ratelimits/change/?kind=override").text
    theirs = Override.objects.get(reason="grant of bolt")
    added = Change.objects.get(kind="override", object_pk=theirs.pk)
    pages = [f"override/{theirs.pk}/change/", f"change/{added.pk}/change/", f"change/{added.pk}/undo/"]
    seen["by its URL"] = [admins["acme"].get(f"/admin/ratelimits/{page}").status_code for page in pages]
    admins["acme"].post("/admin/ratelimits/policy/remove_override/", {"override": theirs.pk})
    seen["kept"] = Override.objects.filter(pk=theirs.pk).exists()
    print(json.dumps(seen))


def refused_callers():
    """Each firm's callers come from an address of their own, so that a page shows whose refusals it has."""
    set_up()
    make_policy("pages", "1/hour", routes=["/login/"], per=["ip"], who="signed_in")
    make_policy("routes", "1/hour", per=["route"])
    make_policy("strict", "2/hour", routes=["POST /basic/"], per=["user"], ban=["1h"])
    admins = {firm: admin_of(firm) for firm in FIRMS}
    for number, firm in enumerate(FIRMS, 1):
        with schema_context(firm):
            visitor = AsyncClient()
            visitor.force_login(User.objects.get())
        client = Client(REMOTE_ADDR=f"192.0.2.{number}")
        for password in ["right"] * 3 + ["wrong"] * 6:  # A policy refuses, and then the lockout does.
            client.post("/basic/", headers=basic_header("ann", password) | {"Host": firm})
        keys = {"team": f"team-of-{firm}", "keys": "a-secret", "routes": "/users/~update"}
        for name, key in [*keys.items()] * 2:
            with schema_context(firm), suppress(RateLimited):
                charge(name, key=key)
        with schema_context("public"):
            for _ in range(2):
                async_to_sync(visitor.get)("/login/", headers={"X-Forwarded-Host": firm})

    def shown(text):
        return sorted(set(re.findall(r"user:(?:ann|pk=[\w~]+)|team:(?:#|[\w-]+)|192\.0\.2\.\d", text)))

    seen = {firm: shown(admins[firm].get("/admin/ratelimits/activity/").text) for firm in FIRMS}
    seen["bolt's address in acme"] = "~bolt" in admins["acme"].get("/admin/ratelimits/usage/?q=192.0.2.2").text
    seen["under ASGI"] = shown(admins["bolt"].get("/admin/ratelimits/activity/?policy=pages").text)
    # Both firms have spent the budget of one address.
    seen["times"] = [re.search(r"pages +(\d+)", command(firm, "activity"))[1] for firm in FIRMS]
    seen["keys and routes"] = [
        len(set(re.findall(r"api_key:#\S+|~update", command(firm, "activity")))) for firm in FIRMS
    ]
    seen["public"] = [each for each in shown(command("public", "activity")) if each.startswith("user:")]
    print(json.dumps(seen))


def admin_forms():
    set_up()
    admin = admin_of("acme")
    seen = {"refused": 0}
    for subject in ("user:pk=1~bolt", "pk=1~bolt", "team:red~bolt "):
        for page in ("override/add/", "policy/set_override/"):
            response = admin.post(f"/admin/ratelimits/{page}", {"subject": subject, "action": "exempt"})
            seen["refused"] += "another tenant" in response.text
    seen["added"] = Override.objects.count()

    with override_settings(RATELIMITS=settings.RATELIMITS | {"READABLE_KEYS": ["team"]}):
        command("acme", "override", "team:a~b", "--exempt", "--policy", "team")
        seen["with a tilde"] = [send(firm, **{"X-Team": "a~b"}).status_code for firm in FIRMS * 2]
        command("bolt", "override", "team:a~b", "--exempt", "--policy", "team")

    def shown(page):
        response = admin.get(f"/admin/ratelimits/{page}")
        return response.status_code, sorted(set(re.findall("~(?:acme|bolt)", response.text)))

    seen["listed"] = [shown("override/"), shown("change/")]
    command("bolt", "override", "ann", "--tier", "pro")
    pages = [f"policy/{Policy.objects.get(name='team').pk}/delete/", f"tier/{Tier.objects.get().pk}/delete/"]
    seen["deleting"] = [shown(page) for page in pages]
    print(json.dumps(seen))


def log_of_a_shared_user():
    set_up()
    for firm in FIRMS * 3:
        send(firm)
    ann = User.objects.get()
    before = [logged(firm) for firm in FIRMS]
    ann.delete()
    print(json.dumps([before, [logged(firm) for firm in FIRMS]]))


def logged(firm):
    with schema_context(firm):
        return [event.count for event in SignInEvent.objects.current()]


def main():
    set_up()
    seen = {}
    for _ in range(4):
        send("acme", "wrong")
    seen["another firm's success"] = [send("bolt").status_code, send("acme", "wrong").status_code]
    for _ in range(5):
        send("acme", "wrong")
    seen["locked"] = [send(firm).status_code for firm in FIRMS]
    with schema_context("bolt"):
        seen["status in bolt"] = lock_status(User.objects.get()).locked
    command("acme", "unlock", "ann")

    with schema_context("bolt"):
        User.objects.get().groups.add(Group.objects.create(name="pro"))
    seen["tier"] = limits()
    seen["budget"] = [send(firm, method="post").status_code for firm in ("acme", "acme", "bolt")]
    seen["key"] = [send(firm, **{"X-Team": "1"}).status_code for firm in ("acme", "acme", "bolt")]
    seen["API key"] = with_key("acme", "acme", "bolt")
    command("acme", "override", "api_key:one", "--rate", "9/hour")
    seen["API key's override"] = with_key(*FIRMS)
    if "ratelimits" in settings.SHARED_APPS:
        command("public", "override", "api_key:one", "--block")
        assert with_key(*FIRMS) == [403, 403]
    with schema_context("bolt"):
        seen["peek in bolt"] = peek("api", key=1).remaining
    command("acme", "reset", "ann")
    seen["usage"] = ["2 of 2" in command("acme", "usage", "ann"), "2 of 4" in command("bolt", "usage", "ann")]

    with schema_context("acme"):
        Override.objects.create(subject="user:ann", action="rate", rate="9/hour")
    seen["override"] = limits()
    post = async_to_sync(AsyncClient().post)
    with schema_context("public"):
        seen["asgi"] = [
            post("/basic/", headers=basic_header("ann", "right") | {"X-Forwarded-Host": firm}).get("X-RateLimit-Limit")
            for firm in FIRMS
        ]
    admin = admin_of("acme")
    pages = ["override/", "signincounter/", "change/", "policy/activity/", "policy/usage/?q=ann"]
    seen["admin"] = {admin.get(f"/admin/ratelimits/{page}").status_code for page in pages} == {200}
    seen["named"] = "user:ann" in admin.get("/admin/ratelimits/override/").text
    print(json.dumps(seen))
