"""The caller's address, and what to tell a site whose requests are counted by a proxy's address instead.

A caller can add to ``X-Forwarded-For`` but cannot take away what a proxy adds. So the lowest count that fits is the
likely one, and one request that shows the settings to be right outweighs any number that suggest otherwise.
"""

import time
from functools import lru_cache
from typing import Any, NamedTuple

from django.http import HttpRequest
from django.utils import translation
from django.utils.translation import gettext as _

from ratelimits.conf import MAX_PROXIES, PRIVATE_NETWORKS, Conf, get_conf
from ratelimits.core.addresses import NO_ADDRESS, Address, Proxies, last_entry, parse_address
from ratelimits.utils.clock import LONG_AGO, is_within
from ratelimits.utils.log import logger

# What may be wrong. Where requests differ, the earliest of these is reported.
NO_HEADER, LOW_COUNT, UNTRUSTED, UNKNOWN_PROXY = range(4)
# Once a request has shown the settings to be right, we look at no other for a minute, and doubt nothing for ten.
RECHECK_SECONDS = 60
CONFIRMED_SECONDS = 600
UNKNOWN_PROXY_REQUESTS = 20  # It takes this many to report an unknown proxy, since a forged header looks the same.
_OTHER_HEADERS = frozenset({"HTTP_X_REAL_IP", "HTTP_FORWARDED", "HTTP_X_FORWARDED_PROTO", "HTTP_X_FORWARDED_HOST"})
_private = Proxies(0, PRIVATE_NETWORKS)


class Diagnosis(NamedTuple):
    """It holds no address: one that a stranger connects from must not be offered as a proxy to trust."""

    cause: int
    proxy_count: int

    def advice(self) -> str:
        values = {
            "count": f"RATELIMITS['TRUSTED_PROXY_COUNT'] = {self.proxy_count}",
            "nginx": "proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;",
        }
        if self.cause == NO_HEADER:
            text = _(
                "Callers seem to share a proxy's address, because it does not add theirs to X-Forwarded-For, the only "
                "header that is read. First make it do so (in nginx: %(nginx)s). Only then use %(count)s."
            )
        elif self.cause == LOW_COUNT:
            text = _(
                "Callers seem to share a proxy's address, because part of X-Forwarded-For is not believed. The likely "
                "setting is %(count)s. Callers can forge that header, so first check that you have that many proxies "
                "and that each adds to it (in nginx: %(nginx)s)."
            )
        else:
            text = _(
                "Callers may share a proxy's address: X-Forwarded-For is not believed from an address outside "
                "RATELIMITS['TRUSTED_PROXIES']. If a CDN or load balancer of yours is missing there, list its "
                "published ranges along with your other proxies, and use %(count)s. Otherwise change nothing, since "
                "callers can forge that header."
            )
        return text % values


def client_address(request: HttpRequest, conf: Conf | None = None) -> Address:
    proxies = (conf or get_conf()).proxies
    meta = request.META
    peer = meta.get("REMOTE_ADDR") or ""
    forwarded_for = meta.get("HTTP_X_FORWARDED_FOR", "")
    address, hops, unread = proxies.walk(peer, forwarded_for)
    monitor = get_monitor(proxies)
    if not 0 <= time.monotonic() - monitor.confirmed_at < RECHECK_SECONDS:
        monitor.observe(meta, address, hops, unread)
    return address


def diagnose(request: HttpRequest) -> Diagnosis | None:
    """From this request alone, which suits one that nobody has forged, such as an operator's own."""
    proxies = get_conf().proxies
    meta = request.META
    return _diagnose(proxies, meta, *proxies.walk(meta.get("REMOTE_ADDR") or "", meta.get("HTTP_X_FORWARDED_FOR", "")))


def is_proxy(address: Address, request: HttpRequest | None) -> bool:
    """Whether we take the address that a request is counted by for a proxy's, which many callers share."""
    proxies = get_conf().proxies
    # One request's headers say nothing of a public address, since any caller can forge them.
    is_credible = _may_be_proxy(proxies, address) or get_monitor(proxies).diagnosis is not None
    return is_credible and request is not None and diagnose(request) is not None


def _may_be_proxy(proxies: Proxies, address: Address) -> bool:
    return _private.trusts(address) or (proxies.trusts(address) and not proxies.trusts_all)


def _diagnose(proxies: Proxies, meta: dict[str, Any], address: Address, hops: int, unread: str) -> Diagnosis | None:
    """``hops`` entries of X-Forwarded-For led to ``address``, and ``unread`` is the rest of that header."""
    if not hops and _may_be_proxy(proxies, address):
        if unread:  # A proxy that sets only X-Real-IP passes on whatever X-Forwarded-For the caller sent.
            real = parse_address(meta.get("HTTP_X_REAL_IP", ""))
            no_header = real is not None and real not in _entries(unread)
        else:
            no_header = not _OTHER_HEADERS.isdisjoint(meta) or (address is NO_ADDRESS and "HTTP_HOST" in meta)
        if no_header:
            return Diagnosis(NO_HEADER, proxies.count or 1)
    entries = _entries(unread) if unread else []
    if not entries:
        return None
    if proxies.trusts(address) and _may_be_proxy(proxies, address):
        # Count as far as the first entry that does not look like another proxy.
        more = next((n for n, entry in enumerate(entries, 1) if not _may_be_proxy(proxies, entry)), len(entries))
        return Diagnosis(LOW_COUNT, min(hops + more, MAX_PROXIES))
    # The server has read the header itself, as uvicorn does, or one more hop would believe any caller.
    if address in entries or (hops and proxies.trusts_all):
        return None
    if hops < proxies.count:
        return Diagnosis(UNTRUSTED, proxies.count)
    # A private address behind a public one is an office's own proxy, not the site's.
    if _private.trusts(entries[0]) and not _private.trusts(address):
        return None
    return Diagnosis(UNKNOWN_PROXY, hops + 1)


def _entries(forwarded_for: str) -> list[Address]:
    """From the right, as far as the first junk."""
    entries: list[Address] = []
    while len(entries) < MAX_PROXIES:
        forwarded_for, entry = last_entry(forwarded_for)
        if entry is None:
            break
        entries.append(entry)
    return entries


class Monitor:
    """What this process's requests say of one set of proxy settings."""

    def __init__(self, proxies: Proxies) -> None:
        self.proxies = proxies
        self.diagnosis: Diagnosis | None = None
        self.confirmed_at = LONG_AGO  # When a request last showed the settings to be right.
        self.unsent = False  # Whether there is news for the store, where `status` and the admin read it.
        self._sent_at = LONG_AGO
        self._doubts = 0  # How many requests have suggested a fault since the last that showed none.
        self._logged: set[Diagnosis] = set()

    def observe(self, meta: dict[str, Any], address: Address, hops: int, unread: str) -> None:
        if "wsgi.multithread" not in meta:  # Explain made the request up. Django sets this under ASGI too.
            return
        found = _diagnose(self.proxies, meta, address, hops, unread)
        if found is None:
            # A health probe shows nothing. Nor does a request that bypassed the proxies.
            passed_all_proxies = unread or hops == self.proxies.count
            if passed_all_proxies and not _may_be_proxy(self.proxies, address):
                self.unsent |= self.diagnosis is not None
                self.diagnosis = None
                self.confirmed_at = time.monotonic()
                self._doubts = 0
            return
        if is_within(CONFIRMED_SECONDS, self.confirmed_at):
            return
        self._doubts += 1
        if found.cause == UNKNOWN_PROXY and self._doubts < UNKNOWN_PROXY_REQUESTS:
            return
        found = min(found, self.diagnosis or found)
        if found != self.diagnosis or not is_within(CONFIRMED_SECONDS, self._sent_at):
            self.diagnosis = found
            self.unsent = True
            self._sent_at = time.monotonic()
        if found not in self._logged:
            self._logged.add(found)
            with translation.override(None):
                logger.warning("%s", found.advice())


get_monitor = lru_cache(maxsize=1)(Monitor)
