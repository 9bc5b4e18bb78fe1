"""The policy file in git: commits, their reverts, and edits that the admin makes meanwhile."""

from datetime import timedelta

import pytest
from django.core.management import CommandError
from django.utils import timezone

from ratelimits import charge
from ratelimits.models import Override, Policy, Tier, UsageRecord
from tests.support.commands import import_policies

pytestmark = pytest.mark.django_db


def quota(name, more=""):
    return f'[policies.{name}]\nper = ["user"]\nlimits = ["100/month calendar"]\n{more}\n'


def used(name):
    return 100 - charge(name, key=7, cost=0).remaining


def names():
    return list(Policy.objects.values_list("name", flat=True))


@pytest.fixture(autouse=True)
def tokens():
    import_policies(quota("tokens"), "--prune")
    charge("tokens", key=7, cost=30)


RENAMED = quota("words", 'renamed_from = "tokens"')


@pytest.mark.parametrize(
    "commits",
    [
        ["[policies]"],
        [quota("words")],
        [RENAMED],
        [RENAMED, quota("units", 'renamed_from = "words"')],
        [RENAMED, "[policies]"],
        [RENAMED, "[policies]", RENAMED],
    ],
)
def test_reverting_brings_the_counts_back(commits):
    for text in (*commits, quota("tokens")):
        import_policies(text, "--prune")
    assert names() == ["tokens"]
    assert used("tokens") == 30
    charge("tokens", key=7, cost=1)
    assert [record.used for record in UsageRecord.objects.for_key("tokens", 7)] == [31]


def test_a_rename_keeps_counts_overrides_and_references_and_is_reverted_without_prune():
    import_policies(quota("narrow", 'capped_by = "tokens"'))
    Override.objects.create(subject="203.0.113.5", action="block", policy=Policy.objects.get(name="tokens"))
    assert 'name: "tokens" -> "words"' in import_policies(RENAMED)
    assert used("words") == 30
    assert Override.objects.get().policy == Policy.objects.get(name="narrow").capped_by
    assert import_policies(RENAMED) == "No changes.\n"
    import_policies(quota("tokens"))
    assert names() == ["narrow", "tokens"]
    assert used("tokens") == 30


@pytest.mark.parametrize("steps", [[RENAMED + quota("tokens")], [RENAMED, RENAMED + quota("tokens")]])
def test_a_new_policy_may_take_the_old_name(steps):
    for text in steps:
        import_policies(text)
    assert (used("words"), used("tokens")) == (30, 0)


def test_renamed_from_no_policy_does_nothing():
    import_policies(quota("words", 'renamed_from = "nothing"'))
    assert (used("words"), used("tokens")) == (0, 30)


@pytest.mark.parametrize("text", [quota("a", "renamed_from = 3"), RENAMED + quota("a", 'renamed_from = "tokens"')])
def test_a_wrong_renamed_from_is_named(text):
    with pytest.raises(CommandError, match="'a', renamed_from"):
        import_policies(text)


def test_a_policy_deleted_in_the_admin_comes_back_with_its_counts(admin_client):
    admin_client.post(f"/admin/ratelimits/policy/{Policy.objects.get().pk}/delete/", {"post": "yes"})
    assert names() == []
    import_policies(quota("tokens"))
    assert used("tokens") == 30


def test_expired_overrides_do_not_block_pruning():
    ended = {"subject": "203.0.113.5", "expires_at": timezone.now() - timedelta(seconds=1)}
    Override.objects.create(action="block", policy=Policy.objects.get(), **ended)
    Override.objects.create(action="tier", tier=Tier.objects.create(name="pro"), **ended)
    import_policies("[policies]", "--prune")
    assert (names(), Tier.objects.count(), Override.objects.count()) == ([], 0, 0)
