"""Prometheus metrics. Importing this module starts them."""

import os
from typing import Any

from django.core.handlers.asgi import ASGIRequest
from django.core.signals import request_finished
from django.http import HttpRequest, HttpResponse
from django.views.decorators.cache import never_cache
from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.exposition import choose_encoder
from prometheus_client.multiprocess import MultiProcessCollector

from ratelimits.contrib.test_runners import under_test
from ratelimits.engine.activity import count_observers
from ratelimits.engine.activity_documents import LOCKOUT, MISSING_POLICY, Counts
from ratelimits.lockout import events
from ratelimits.rules.cache import get_rules
from ratelimits.stores import has_outage
from ratelimits.stores.failover import latency_observers
from ratelimits.utils.threads import Job

_OUTCOMES = "allowed", "refused", "would_refuse"
_SITE_WIDE_BLOCK = ""  # Its label, in place of a policy's name.
_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1)

decisions = Counter("ratelimits_decisions", "Decisions, by policy and outcome.", ["policy", "outcome"])
sign_ins = Counter("ratelimits_sign_ins", "Sign-ins, locks and unlocks, by outcome.", ["outcome"])
latency = Histogram("ratelimits_store_seconds", "How long the store took to answer a call.", buckets=_BUCKETS)
# The latest report wins, so a worker that dies during an outage cannot leave this at 1.
down = Gauge("ratelimits_store_down", "1 while a store cannot be reached.", multiprocess_mode="mostrecent")


def _report_state() -> bool:
    down.set(is_down := has_outage())
    return is_down


# Only a worker that has just used the store reports: an idle one has not heard of an outage.
_reporting = Job("metrics", 0.5, _report_state)


def _start_series(policy: str) -> None:
    """Prometheus sees no increase in a series that first appears above 0, so an alert would miss those refusals."""
    for outcome in _OUTCOMES:
        decisions.labels(policy, outcome)


def _count(by_policy: Counts) -> None:
    for policy, counts in by_policy.items():
        if policy not in (LOCKOUT, MISSING_POLICY):
            for outcome, count in zip(_OUTCOMES, counts, strict=True):
                # A counter cannot fall, although a count may be taken back after it was sent.
                decisions.labels(getattr(policy, "name", _SITE_WIDE_BLOCK), outcome).inc(max(count, 0))
    if _report_state():
        _reporting.ask()


def _after_request(**kwargs: Any) -> None:
    if not _reporting.due and has_outage():  # Under `on_outage = "allow"` nothing is counted.
        _reporting.ask()


for _outcome in events.Outcome:  # These series start at 0 too.
    sign_ins.labels(_outcome)
events.observers.append(lambda outcome: sign_ins.labels(outcome).inc())
count_observers.append(_count)
latency_observers.append(latency.observe)
request_finished.connect(_after_request)


def _has_several_workers(request: HttpRequest) -> bool:
    """Only a WSGI server tells. Django sets the same flag on every ASGI request, and so does its test client."""
    is_test_client = request.META.get("SERVER_NAME") == "testserver" or under_test()
    if isinstance(request, ASGIRequest) or is_test_client:
        return False
    return bool(request.META.get("wsgi.multiprocess"))


@never_cache
def metrics(request: HttpRequest) -> HttpResponse:
    """The metrics of all this machine's workers, the site's own included."""
    for policy in (_SITE_WIDE_BLOCK, *get_rules().policies):
        _start_series(policy)
    registry = REGISTRY
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        registry = CollectorRegistry()
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    elif _has_several_workers(request):
        problem = "The site has several workers, and these figures would be those of one. Set PROMETHEUS_MULTIPROC_DIR."
        return HttpResponse(problem, "text/plain", 503)
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return HttpResponse(encode(registry), content_type)
