"""The models as a site's own code uses them."""

import json

import pytest
from asgiref.sync import async_to_sync
from django.core import serializers
from django.core.exceptions import ValidationError
from django.core.management import call_command
from django.db.models import Value
from django.db.models.functions import Concat
from django.forms import modelform_factory

from ratelimits.models import Limit, LockoutRule, Override, Policy, Tier
from tests.helpers import make_policy

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("policy_site")]


@pytest.fixture
def ann(django_user_model):
    return django_user_model.objects.create(username="ann", email="ann@example.com")


def block(subject):
    return Override(subject=subject, action="block")


def subjects():
    return list(Override.objects.order_by("pk").values_list("subject", flat=True))


def existing():
    return Override.objects.get_or_create(subject="ip:203.0.113.5", action="block")[0]


def edited(subject):
    row = existing()
    row.subject = subject
    return row


def load(subject, tmp_path):
    rows = [{"model": "ratelimits.override", "fields": {"subject": subject, "action": "block"}}]
    (file := tmp_path / "rows.json").write_text(json.dumps(rows))
    call_command("loaddata", file, verbosity=0)


@async_to_sync
async def wait(coroutine):
    await coroutine


rows = Override.objects
WAYS = {
    "bulk_create": lambda subject, _: rows.bulk_create(block(each) for each in [subject]),
    "abulk_create": lambda subject, _: wait(rows.abulk_create(objs=[block(subject)])),
    "related": lambda subject, _: make_policy("p", "1/s").overrides.bulk_create([block(subject)]),
    "bulk_update": lambda subject, _: rows.bulk_update(iter([edited(subject)]), ["subject"]),
    "abulk_update": lambda subject, _: wait(rows.abulk_update([edited(subject)], ["subject"])),
    "update": lambda subject, _: rows.filter(pk=existing().pk).update(subject=subject),
    "aupdate": lambda subject, _: wait(rows.filter(pk=existing().pk).aupdate(subject=subject)),
    "expression": lambda s, _: rows.filter(pk=existing().pk).update(subject=Concat(Value(s[:2]), Value(s[2:]))),
    "get_or_create": lambda subject, _: [rows.get_or_create(subject=subject, action="block") for _ in "12"],
    "update_or_create": lambda s, _: [rows.update_or_create(subject=s, defaults={"action": "block"}) for _ in "12"],
    "loaddata": load,
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_writing_a_subject_does_as_create(way, ann, tmp_path):
    for subject in ("user:ann", "User: ANN", "user:Ann@example.com", "2001:db8::1", "Team:boss@example.org"):
        created = rows.create(subject=subject, action="block").subject
        rows.all().delete()
        WAYS[way](subject, tmp_path)
        assert subjects() == [created] != [subject]
        rows.all().delete()
    with pytest.raises(ValueError, match=r"No user.*'nobody'"):
        WAYS[way]("user:nobody", tmp_path)
    assert subjects() in ([], ["ip:203.0.113.5"])


def test_a_user_blocked_in_bulk_is_blocked(ann, client):
    client.force_login(ann)
    rows.bulk_create([block("user:ann")])
    assert client.get("/page").status_code == 403


def test_thousands_take_few_queries(django_user_model, django_assert_max_num_queries):
    django_user_model.objects.bulk_create(django_user_model(username=f"u{n}", email=f"{n}@x.org") for n in range(2000))
    keys = dict(django_user_model.objects.values_list("username", "pk"))
    spellings = ["user:u{}", "user:U{}", "user:{}@X.org", "team:{}@x.org"]
    with django_assert_max_num_queries(30):
        rows.bulk_create(block(spellings[n % 4].format(n)) for n in range(2000))
    assert all(each == f"user:pk={keys[f'u{n}']}" for n, each in enumerate(subjects()) if n % 4 < 3)


def test_one_bad_subject_writes_none(ann, django_user_model):
    django_user_model.objects.create(username="anna", email=ann.email)
    for bad, words in ((f"user:{ann.email}", "Several users"), ("gone:1", "not one of"), ("junk", "names no caller")):
        with pytest.raises(ValueError, match=words):
            rows.bulk_create([block("user:ann"), block(bad)], batch_size=1)
    assert subjects() == []


def test_a_dump_loads_as_it_was(ann, settings, tmp_path):
    rows.bulk_create(map(block, ["user:ann", "team:acme", "team:boss@example.org", "10.0.0.0/8"]))
    before = subjects()
    (file := tmp_path / "dump.json").write_text(serializers.serialize("json", rows.all()))
    rows.all().delete()
    ann.delete()
    settings.RATELIMITS = {}
    call_command("loaddata", file, verbosity=0)
    assert subjects() == before


def errors(row):
    try:
        row.full_clean()
    except ValidationError as error:
        return {field: " ".join(messages) for field, messages in error.message_dict.items()}
    return {}


@pytest.mark.parametrize(
    ("model", "fields", "field", "words"),
    [
        (Policy, {"name": "two words"}, "name", "no spaces"),
        (Policy, {"name": "WIDE"}, "name", "only in case"),
        (Policy, {"name": "wide"}, "name", "already exists"),
        (Policy, {"name": None}, "name", "null"),
        (Policy, {"name": "p", "routes": ["/fine", "api/*"]}, "routes", "api/*"),
        (Policy, {"name": "p", "exclude": 7}, "exclude", "must be a list"),
        (Policy, {"name": "p", "per": ["gone"]}, "per", "KEYS"),
        (Policy, {"name": "p", "cost": "gone"}, "cost", "COSTS"),
        (Policy, {"name": "p", "capped_by_id": 99999}, "capped_by", "99999"),
        (Tier, {"name": "PRO"}, "name", "only in case"),
        (Tier, {"name": "pro"}, "name", "already exists"),
        (Tier, {"name": None}, "name", "null"),
        (Tier, {"name": "t", "groups": 5}, "groups", "must be a list"),
        (Tier, {"name": "t", "priority": 10**7}, "priority", "whole number"),
        (Override, {"subject": "user:nobody", "action": "block"}, "subject", "No user"),
        (Override, {"subject": "10.0.0.1", "action": "block", "expires_at": "soon"}, "expires_at", "invalid format"),
        (LockoutRule, {"minutes": 0}, "minutes", "greater than or equal to 1"),
    ],
)
def test_full_clean_names_the_field(model, fields, field, words):
    make_policy("wide", "100/min", tiers={"pro": ["200/min"]})
    found = errors(model(**fields))
    assert list(found) == [field] and words in found[field]


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"amount": 0, "period": "s"}, "amount", "between 1 and"),
        ({"amount": "many", "period": "s"}, "amount", "integer"),
        ({"amount": 1, "period": "fortnight"}, "period", "not a unit"),
        ({"amount": 1, "period": "s", "window": "round"}, "window", "not a window"),
        ({"amount": 1, "period": "s", "burst": 2}, "burst", "Only a bucket"),
        ({"window": "unlimited"}, "tier", "Only a tier"),
        ({"amount": 1, "period": "s", "tier_id": 99999}, "tier", "99999"),
        ({"amount": 1, "period": "60s"}, "period", "same period"),
        ({"amount": 6001, "period": "hour"}, "amount", "at most 6,000"),
    ],
)
def test_a_limit_is_validated_with_its_siblings_and_caps(fields, field, words):
    make_policy("wide", "100/min")
    found = errors(Limit(policy=make_policy("p", "5/min", capped_by="wide"), **fields))
    assert list(found) == [field] and words in found[field]


def test_a_policy_is_built_row_by_row():
    tier, policy = Tier(name="pro"), Policy(name="p", routes=["get /page"])
    for row in (tier, policy):
        row.full_clean()
        row.save()
    assert "at least one limit" in errors(policy)["__all__"]
    for limit in (Limit(tier=tier, window="unlimited"), Limit(amount=5, period="1 Minute")):
        limit.policy = policy
        limit.full_clean()
        limit.save()
    assert (errors(policy), errors(limit), policy.routes, limit.period) == ({}, {}, ["GET /page"], "min")
    limit.tier = Tier.objects.create(name="free")
    assert "at least one limit" in errors(limit)["__all__"]


def test_saved_rows_are_validated_with_the_other_policies():
    wide, other = make_policy("wide", "100/min"), make_policy("reports", "500/min")
    narrow = make_policy("narrow", "50/min", capped_by="wide")
    limit = wide.limits.get()
    limit.amount = 49
    assert "This caps 'narrow'" in errors(limit)["amount"]
    wide.name = "wider"
    assert errors(wide) == {}
    wide.capped_by = narrow
    assert "leads back" in errors(wide)["capped_by"]
    other.name, other.capped_by = "renamed", narrow
    found = errors(other)
    assert "A view names" in found["name"] and "500/min: This can be at most 50" in found["capped_by"]


def test_a_sites_own_form_hears_only_of_its_fields():
    policy = make_policy("p", "1/s")
    policy.per = ["gone"]
    form = modelform_factory(Policy, fields=["name"])({"name": "two words"}, instance=policy)
    assert list(form.errors) == ["name"]
