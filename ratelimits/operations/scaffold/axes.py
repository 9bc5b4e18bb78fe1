"""django-axes's settings, as a lockout rule. They are read without importing it, since it may be gone."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from math import ceil

import tomli_w
from django.conf import settings

from ratelimits.conf import has_middleware
from ratelimits.operations.scaffold.draft import Draft, comment
from ratelimits.utils.urlconf import as_names

_OVERRIDE = "An override can exempt or block an address for policies, but lockout has no exceptions."
_RESPONDER = "A responder or the template ratelimits/refused.html decides what a refusal says."
_TRUST_DEVICES = "So that a stranger cannot lock out a user's own browser, set trust_devices = true under [lockout]."
# Settings that are off unless the site turns them on.
_WITHOUT_TWIN = {
    "AXES_IP_WHITELIST": _OVERRIDE,
    "AXES_IP_BLACKLIST": _OVERRIDE,
    "AXES_WHITELIST_CALLABLE": _OVERRIDE,
    "AXES_LOCKOUT_CALLABLE": _RESPONDER,
    "AXES_LOCKOUT_TEMPLATE": _RESPONDER,
    "AXES_LOCKOUT_URL": _RESPONDER,
    "AXES_LOCKOUT_TIERS": "Every lock has the same length, so only the first tier is carried over.",
    "AXES_ONLY_ADMIN_SITE": "Lockout covers every sign-in.",
    "AXES_USERNAME_CALLABLE": "See RATELIMITS['FIND_ACCOUNT'].",
    "AXES_CLIENT_IP_CALLABLE": "See RATELIMITS['TRUSTED_PROXY_COUNT'].",
    "AXES_IPWARE_PROXY_COUNT": "See RATELIMITS['TRUSTED_PROXY_COUNT'].",
}


def _minutes(cool_off: object) -> object:
    with suppress(OverflowError, ValueError):
        length = timedelta(hours=cool_off) if isinstance(cool_off, int | float) else cool_off
        if isinstance(length, timedelta):
            return ceil(length / timedelta(minutes=1))
    return cool_off


def _unlike_parameters() -> Iterator[str]:
    """How what django-axes locks differs from an account."""
    parameters = getattr(settings, "AXES_LOCKOUT_PARAMETERS", None)
    if parameters is None:  # It is no longer installed, and so has not read its older settings.
        together = getattr(settings, "AXES_LOCK_OUT_BY_COMBINATION_USER_AND_IP", False)
        by_name = getattr(settings, "AXES_ONLY_USER_FAILURES", False)
        parameters = ["username"] if by_name else [["username", "ip_address"]] if together else ["ip_address"]
    if not isinstance(parameters, list | tuple):
        yield f"AXES_LOCKOUT_PARAMETERS is a function. Lockout locks the account from everywhere. {_TRUST_DEVICES}"
        return
    for names in map(as_names, parameters):
        if "username" not in names:
            yield (
                "AXES_LOCKOUT_PARAMETERS, which locks addresses or clients. Lockout locks the account, and a "
                "bad_credentials policy limits the address."
            )
        elif len(names) > 1:
            yield (
                f"AXES_LOCKOUT_PARAMETERS, which locks by {' and '.join(names)} together. Lockout locks the account "
                f"from everywhere. {_TRUST_DEVICES}"
            )


def carry_axes(draft: Draft) -> None:
    if not any(name.startswith("AXES_") for name in dir(settings)):  # Installed, it fills in its own defaults.
        return
    for name in ("AXES_ENABLED", "AXES_LOCK_OUT_AT_FAILURE"):
        if not getattr(settings, name, True):
            draft.left.append(f"django-axes's settings: {name} is off, so it locks nobody.")
            return
    limit = getattr(settings, "AXES_FAILURE_LIMIT", 3)
    cool_off = getattr(settings, "AXES_COOLOFF_TIME", None)
    if tiers := getattr(settings, "AXES_LOCKOUT_TIERS", None):
        first = min(tiers, key=lambda tier: tier.failures)
        limit = first.failures
        cool_off = first.cooloff
    if cool_off is None:
        draft.left.append("Locks with no end (AXES_COOLOFF_TIME is not set). They last a day, the longest there is.")
        cool_off = 24
    rule = {}
    for field, name, value, most in (
        ("max_failed_attempts", "AXES_FAILURE_LIMIT", limit, 100),
        ("minutes", "AXES_COOLOFF_TIME", _minutes(cool_off), 1440),
    ):
        if not isinstance(value, int):
            draft.left.append(f"{name} is not a plain number. Set {field} under [lockout] yourself.")
            continue
        rule[field] = min(max(int(value), 1), most)
        if rule[field] != value:
            draft.left.append(f"{name} as it is: {field} would be {value}, and must be from 1 to {most}.")
    draft.left += [f"{name}. {advice}" for name, advice in _WITHOUT_TWIN.items() if getattr(settings, name, None)]
    draft.left += _unlike_parameters()
    if not has_middleware():
        draft.left.append("django-axes's limit and cool-off, since lockout needs the middleware.")
    elif rule:
        draft.tables.append(comment("From django-axes.") + tomli_w.dumps({"lockout": rule}))
