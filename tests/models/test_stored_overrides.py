"""Overrides that were written without ``save()``."""

import pytest
from django.core.management import CommandError
from django.db import connection

from ratelimits.checks import all_findings
from ratelimits.models import Override, Revision
from tests.helpers import make_policy
from tests.support.commands import command

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("subject", ["user:ann", "203.0.113.5"])
def test_a_subject_stored_as_typed_is_reported_until_it_is_saved_again(subject, django_user_model):
    django_user_model.objects.create(username="ann")
    row = Override.objects.create(subject=subject, action="block")
    with connection.cursor() as cursor:
        cursor.execute("UPDATE ratelimits_override SET subject = %s", [subject])
    with pytest.raises(CommandError, match=f"W011: Override {row.pk}: '{subject}' was stored as typed"):
        command("check", "--strict")
    Override.objects.get().save()
    assert "ratelimits.W011" not in [finding.id for finding in all_findings()]


def test_adding_an_override_to_a_policy_and_removing_it_go_live(client):
    make_policy("page", "1/min", routes=["/page"])
    other = make_policy("other", "1/min")
    row = Override.objects.create(subject="127.0.0.1", action="block")
    assert client.get("/page").status_code == 403
    before = Revision.load().overrides
    other.overrides.add(row)
    assert Revision.load().overrides != before
    assert client.get("/page").status_code == 404
    other.overrides.remove(row)
    assert client.get("/page").status_code == 403
