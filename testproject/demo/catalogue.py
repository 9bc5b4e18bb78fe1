"""The running site's policy file and tour, and the users that every site has."""

import tomllib
from pathlib import Path
from typing import Any

from django.conf import settings
from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import Group, User
from rest_framework.authtoken.models import Token

# A user's group is its team on the monitoring site, and its account on the hosting site.
USERS = {"alice": "acme", "bob": "acme", "carol": "globex"}
PASSWORD = "demo"


def site_file(name: str) -> str:
    return (Path(__file__).parent.parent / settings.DEMO_SITE / name).read_text(encoding="utf-8")


def read_tour() -> dict[str, Any]:
    """The site's ``title`` and ``summary``, and by section the requests worth trying."""
    tour = tomllib.loads(site_file("tour.toml"))
    for stops in tour["sections"].values():
        for stop in stops:
            stop["method"], stop["path"] = stop["request"].split()
    return tour


def create_users() -> None:
    for name, group in USERS.items():
        defaults = {"email": f"{name}@example.com", "password": lambda: make_password(PASSWORD)}
        user, created = User.objects.get_or_create(username=name, defaults=defaults)
        if created:
            user.groups.add(Group.objects.get_or_create(name=group)[0])
        Token.objects.get_or_create(user=user)


def tokens() -> dict[str, str]:
    found = Token.objects.filter(user__username__in=USERS).order_by("user__username")
    return dict(found.values_list("user__username", "key"))
