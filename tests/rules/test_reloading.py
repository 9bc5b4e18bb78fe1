"""Reading only what has changed gives the same rules as reading everything."""

import random

import pytest
from django.db import connection, transaction

from ratelimits.models import Override
from tests.helpers import make_policy
from tests.support.clients import token

pytestmark = pytest.mark.usefixtures("site")
SUBJECTS = ["ip:10.0.0.1", "ip:10.0.0.0/24", "ip:10.0.0.0/8", "ip:2001:db8::/32"]


def status(client, address):
    return client.get("/plain", REMOTE_ADDR=address).status_code


def fill(count):
    Override.objects.bulk_create(Override(subject=f"ip:11.0.{n >> 8}.{n & 255}", action="block") for n in range(count))


def test_random_edits(client, configure, alice):
    make_policy("p", "100000/min", routes="/**")
    senders = [{"REMOTE_ADDR": address} for address in ("10.0.0.1", "10.0.0.2", "10.1.0.0", "2001:db8::1")]
    senders.append(token(alice))

    def play(after_each_edit):
        dice, seen = random.Random(0), []
        Override.objects.all().delete()
        for _ in range(100):
            for _ in range(dice.randrange(4)):
                row = dice.choice([Override(), *Override.objects.order_by("pk")])
                row.subject = dice.choice([*SUBJECTS, f"user:pk={alice.pk}"])
                row.action = dice.choice(["block", "exempt"])
                with transaction.atomic():
                    dice.choice([row.save, row.save, row.delete if row.pk else row.save])()
                    if dice.random() < 0.1:
                        Override.objects.filter(subject=row.subject).update(action="block")
                    transaction.set_rollback(dice.random() < 0.2)
            after_each_edit()
            responses = [client.get("/api", **sender) for sender in senders]
            seen += [(response.status_code, "X-RateLimit-Limit" in response) for response in responses]
        return seen

    from_changes = play(lambda: None)
    assert set(from_changes) == {(200, True), (200, False), (403, False)}
    assert from_changes == play(configure)  # After a change of settings, everything is read again.


def test_one_edit_among_many_reads_one_row(client):
    def queries(address, expected):
        seen = []
        with connection.execute_wrapper(lambda execute, *query: seen.append(query[0]) or execute(*query)):
            assert status(client, address) == expected
        return len(seen)

    fill(2500)
    assert status(client, "10.0.0.1") == 200
    assert queries("10.0.0.1", 200) == 1
    Override.objects.create(subject="ip:10.0.0.1", action="block")
    assert queries("10.0.0.1", 403) == 3
    assert queries("11.0.9.195", 403) == 1


def test_more_edits_than_the_journal_holds(client):
    fill(1)
    assert status(client, "11.0.0.0") == 403
    addresses = [f"10.0.0.{number}" for number in range(256)]
    for address in addresses:
        Override.objects.create(subject=f"ip:{address}", action="block")
    assert {status(client, address) for address in [*addresses, "11.0.0.0"]} == {403}


def test_a_row_that_cannot_be_read_spoils_no_other(client, caplog):
    fill(2)
    with connection.cursor() as cursor:
        cursor.execute("UPDATE ratelimits_override SET subject = 'ip:junk' WHERE subject = 'ip:11.0.0.0'")
    assert status(client, "11.0.0.1") == 403
    assert "cannot be read" in caplog.text
