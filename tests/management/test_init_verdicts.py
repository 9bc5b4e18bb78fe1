"""A random site under DRF's own throttles, and the same site after `init`, answer a random timeline alike."""

import time
from random import Random

import pytest
from django.core.cache import cache
from django.http import HttpResponse
from django.test import Client
from django.urls import path
from freezegun import freeze_time
from rest_framework.authtoken.models import Token
from rest_framework.throttling import AnonRateThrottle, ScopedRateThrottle, SimpleRateThrottle, UserRateThrottle

from ratelimits.throttling import PolicyThrottle
from tests.support.commands import command, import_policies
from tests.support.urlconfs import api, urlconf


class Burst(UserRateThrottle):
    scope = "burst"


class Own(AnonRateThrottle):
    scope, rate = "own", "2/m"


CLASSES = [AnonRateThrottle, UserRateThrottle, ScopedRateThrottle, Burst, Own]


def urls(views):
    patterns = [
        path(f"{folder}/{number}/<int:pk>/", api(**attributes), name=f"v{number}" if number % 2 else None)
        for number, (folder, attributes) in enumerate(views)
    ]
    return urlconf(path("mixed/page/", lambda request: HttpResponse()), *patterns)


def play(timeline, refund):
    verdicts, client = [], Client()
    with freeze_time("2030-01-01") as clock:
        for pause, url, headers in timeline:
            clock.tick(pause)
            histories = cache._cache.copy(), cache._expire_info.copy()
            verdicts.append(client.get(url, headers=headers).status_code)
            if refund and verdicts[-1] == 429:
                cache.clear()
                cache._cache.update(histories[0])
                cache._expire_info.update(histories[1])
    return verdicts


# With one class on a view DRF runs untouched. With several, the listed difference is taken out of it:
# a request that one throttle refuses is not charged to the others.
@pytest.mark.parametrize("most_classes", [1, 4])
@pytest.mark.parametrize("seed", range(5))
def test_random_timelines(seed, most_classes, settings, drf, monkeypatch, django_user_model):
    random = Random(seed * 10 + most_classes)

    def classes(fewest):
        return random.sample(CLASSES, random.randint(fewest, most_classes))

    rates = {
        scope: f"{random.randint(1, 4)}/{random.choice(['sec', 'm', 'minute', 'month', 'hour', 'day'])}"
        for scope in ("anon", "user", "burst", "uploads", "up+down")
    } | {"open": None}
    views = []
    for _ in range(8):
        attributes = {"throttle_scope": random.choice([None, "uploads", "up+down", "open"])}
        if random.random() < 0.5:
            attributes["throttle_classes"] = classes(0)
        views.append((random.choice(["api", "mixed"]), attributes))
    tokens = [Token.objects.create(user=django_user_model.objects.create(username=name)) for name in "ab"]
    targets = ["/mixed/page/", *(f"/{folder}/{number}/7/" for number, (folder, _) in enumerate(views))]
    timeline = [
        (
            random.choices([0, 0.25, 1, 15, 60, 3600, 86_400], [60, 15, 10, 10, 3, 1, 1])[0],
            random.choice(targets),
            {"X-Forwarded-For": f"198.51.100.{random.randrange(200)}, 203.0.113.{random.randrange(2)}"}
            | random.choice([{}, {}, *({"Authorization": f"Token {token.key}"} for token in tokens)]),
        )
        for _ in range(250)
    ]

    monkeypatch.setattr(SimpleRateThrottle, "timer", staticmethod(lambda: time.time()))
    drf(classes(1), rates, NUM_PROXIES=1)
    settings.ROOT_URLCONF = urls(views)
    before = play(timeline, refund=most_classes > 1)

    text = command("init")
    import_policies(text)
    exec(next(line[1:].strip() for line in text.splitlines() if "RATELIMITS = " in line), advice := {})
    settings.RATELIMITS = advice["RATELIMITS"]
    drf([PolicyThrottle], {})
    for _, attributes in views:
        if attributes.get("throttle_classes"):
            attributes["throttle_classes"] = [PolicyThrottle]
    settings.ROOT_URLCONF = urls(views)

    assert set(before) == {200, 429}
    assert play(timeline, refund=False) == before
