"""How the limiter itself is doing."""

import statistics
import time
import timeit
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from django.http import HttpRequest
from django.utils.translation import gettext as _

from ratelimits import lockout
from ratelimits.callers.addresses import Diagnosis, client_address, diagnose
from ratelimits.conf import get_conf
from ratelimits.engine.activity_documents import proxies_document_name
from ratelimits.operations.activity import Activity, by_uid, read_documents
from ratelimits.rules.cache import get_cache, get_rules
from ratelimits.stores import all_stores, get_durable_store, get_store
from ratelimits.stores.base import StoreError
from ratelimits.stores.failover import FailoverStore

FINE = "fine"
WARNING = "warning"
FAILING = "failing"


class Fact(NamedTuple):
    label: str
    text: str
    level: str = FINE


def status(request: HttpRequest | None = None) -> list[Fact]:
    """``request`` is the operator's own."""
    facts = [*_store(get_store(), _("Counts are kept in"))]
    if durable := separate_durable_store():
        facts += _store(durable, _("Counts of durable policies are kept in"))
    facts += [*_rules(), *_uncounted(), *_addresses(request)]
    return [*facts, Fact(_("Sign-in lockout"), _("on") if lockout.is_on() else _("off"))]


def separate_durable_store() -> FailoverStore | None:
    """The store of durable policies, if there are any and the others are counted elsewhere."""
    durable = get_durable_store()
    is_used = durable is not get_store() and any(each.spec.is_durable for each in get_rules().policies.values())
    return durable if is_used else None


def _store(first: FailoverStore, title: str) -> Iterator[Fact]:
    for each in all_stores(first):
        store = each.store
        label = title if each is first else _("Until it is back, counts are kept in")
        try:
            latency = statistics.median(timeit.repeat(store.probe, number=1, repeat=3))
        except StoreError as error:
            details = {"seconds": time.time() - (each.down_since or 0), "error": error}
            words = _("unreachable for %(seconds)d s: %(error)s") if each.down_since else _("unreachable: %(error)s")
            yield Fact(label, store.description.translated())
            yield Fact(_("Outage"), words % details, FAILING)
            continue
        yield Fact(label, store.description.translated())  # Only a call tells a Redis from a cluster.
        alone = _("%s. The admin and the commands show the counts of this machine only.")
        yield Fact(_("Counts are shared by"), _(store.reach) if store.shared else alone % _(store.reach))
        yield Fact(_("Time to count a request"), _("%.2f ms") % (latency * 1000))
        if each.recovered_at:
            details = {"seconds": time.time() - each.recovered_at, "error": each.error}
            yield Fact(_("Last outage"), _("ended %(seconds)d s ago: %(error)s") % details)
        return


def _rules() -> Iterator[Fact]:
    rules = get_rules()
    if not rules.enabled:
        yield Fact(_("Limits"), _("turned off: RATELIMITS['ENABLED'] is false"), WARNING)
        return
    if get_cache().error:
        yield Fact(_("Database"), _("the policies cannot be read: %s") % get_cache().error, FAILING)
    if rules.matcher.loaded:
        modes = [policy.spec.mode for policy in rules.policies.values()]
        counts = {mode: modes.count(mode) for mode in ("enforce", "shadow", "off")}
        yield Fact(_("Policies"), _("%(enforce)d enforced, %(shadow)d in shadow mode, %(off)d off") % counts)
        age = time.time() - rules.built_at
        ages = {"built": age, "checked": min(time.monotonic() - get_cache().checked_at, age)}
        words = _("%(built)d s ago. This process last looked for changes %(checked)d s ago.")
        yield Fact(_("Policies were loaded"), words % ages)


def _uncounted() -> Iterator[Fact]:
    with suppress(StoreError):
        for policy, words in Activity(by_uid(get_rules())).uncounted.items():
            yield Fact(_("Policy %s, in the last hour") % policy.name, words, WARNING)


def _addresses(request: HttpRequest | None) -> Iterator[Fact]:
    chain = request.META.get("HTTP_X_FORWARDED_FOR", "")[-500:] if request else ""
    yield Fact(_("Proxies expected in front of the site"), str(get_conf().proxies.count))
    if request:
        yield Fact(_("Your requests are counted under"), client_address(request).caller)
        yield Fact(_("Your connection comes from"), request.META.get("REMOTE_ADDR") or _("a unix socket"))
        yield Fact(_("Your X-Forwarded-For header"), chain or _("not sent"))
    if advice := proxy_advice(request):
        yield Fact(_("Proxy settings"), advice, WARNING)


def proxy_advice(request: HttpRequest | None) -> str:
    """What the workers have found, and what the operator's own request shows."""
    found = diagnose(request) if request else None
    with suppress(StoreError):
        if theirs := next(read_documents([proxies_document_name()])).get("diagnosis"):
            found = min(filter(None, [found, Diagnosis(*theirs)]))
    return found.advice() if found and get_conf().enabled else ""
