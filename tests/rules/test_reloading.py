"""Reading only what has changed gives the same snapshot as reading everything."""

import random

import pytest
from django.db import connection, transaction

from ratelimits.conf import get_conf
from ratelimits.core.addresses import parse_address
from ratelimits.models import Override
from ratelimits.rules.loading import RuleSet, load, unannounced

pytestmark = pytest.mark.django_db
SUBJECTS = ["ip:10.0.0.1", "ip:10.0.0.0/24", "ip:10.0.0.0/8", "ip:2001:db8::/32", "user:pk=1"]


def reloaded(old=None, thorough=False, suspects=()):
    return load(old or RuleSet.empty(get_conf(), True), "default", thorough, suspects)


def meaning(snapshot):
    each = snapshot.overrides
    found = [each.find(parse_address(text), ["user:1"]) for text in ("10.0.0.1", "10.0.0.2", "10.1.0.0", "2001:db8::1")]
    return found, each.any, each.blocks, each.blocks_by_identity, each.identity_kinds


def fill(count):
    rows = (Override(subject=f"ip:11.0.{n >> 8}.{n & 255}", action="exempt") for n in range(count))
    Override.objects.bulk_create(rows)


def test_random_edits():
    dice, snapshot = random.Random(0), reloaded()
    for _ in range(100):
        before = meaning(snapshot)
        for _ in range(dice.randrange(4)):
            row = dice.choice([Override(), *Override.objects.all()])
            row.subject, row.action = dice.choice(SUBJECTS), dice.choice(["block", "exempt"])
            with transaction.atomic():
                dice.choice([row.save, row.save, row.delete if row.pk else row.save])()
                if dice.random() < 0.1:
                    Override.objects.filter(subject=row.subject).update(action="block")
                transaction.set_rollback(dice.random() < 0.2)
        old, snapshot = snapshot, reloaded(snapshot)
        assert meaning(snapshot) == meaning(reloaded())
        assert meaning(old) == before


def test_one_edit_among_many_reads_one_row(django_assert_num_queries):
    fill(2500)
    snapshot = reloaded()
    with django_assert_num_queries(1):
        assert reloaded(snapshot) is snapshot
    Override.objects.create(subject="ip:10.0.0.1", action="block")
    with django_assert_num_queries(3):
        new = reloaded(snapshot)
    assert (len(new.overrides), new.overrides.blocks, new.matcher) == (2501, True, snapshot.matcher)
    assert reloaded(new, thorough=True) is new
    assert unannounced(new, "default") == []


def test_more_edits_than_the_journal_holds():
    fill(1)
    snapshot = reloaded()
    for number in range(256):
        Override.objects.create(subject=f"ip:10.0.0.{number}", action="block")
    assert len(reloaded(snapshot).overrides) == 257


def test_a_row_that_cannot_be_read_spoils_no_other(caplog):
    fill(2)
    with connection.cursor() as cursor:
        cursor.execute("UPDATE ratelimits_override SET subject = 'ip:junk' WHERE subject = 'ip:11.0.0.0'")
    assert reloaded().overrides.find(parse_address("11.0.0.1"), [])
    assert "cannot be read" in caplog.text
