"""A site's subscriptions, for ``PLANS``."""

from django.contrib.auth.models import Group

PLANS = {"team": f"{__name__}.plan", "user": f"{__name__}.plan"}
subscriptions = {}  # By a team's name or a user's primary key: a plan, or an error to raise.
asked = []


def plan(customer):
    asked.append(customer)
    Group.objects.exists()  # As a real one does, it needs the database.
    if isinstance(found := subscriptions.get(customer), Exception):
        raise found
    return found
