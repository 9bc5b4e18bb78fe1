"""The database's rows as the file's tables."""

from collections.abc import Mapping
from typing import Any

import tomli_w

from ratelimits.core.policies import PolicySpec, parse_policy
from ratelimits.lockout import is_on
from ratelimits.models import LockoutRule
from ratelimits.models.policies import stored_policies, stored_tiers

LOCKOUT_FIELDS = ("max_failed_attempts", "minutes", "trust_devices")
_DEFAULTS = PolicySpec("").to_fields() | {"groups": [], "priority": 0}


def policy_values(name: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """A stored policy in its one spelling. One that cannot be read stays as it is, so that it can be fixed."""
    spec, faults = parse_policy(name, fields)
    return dict(fields) if faults else spec.to_fields()


def lockout_values(rule: LockoutRule) -> dict[str, Any]:
    return {name: getattr(rule, name) for name in LOCKOUT_FIELDS}


def _writable(value: Any) -> Any:
    """TOML has no null, which a broken row's JSON may hold."""
    if isinstance(value, dict):
        return {key: _writable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_writable(item) for item in value]
    return "" if value is None else value


def _without_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _writable(value) for key, value in values.items() if value != _DEFAULTS[key]}


def export_policies() -> str:
    """The file that, imported here, would change nothing."""
    document: dict[str, Any] = {}
    if tiers := stored_tiers():
        document["tiers"] = {name: _without_defaults(tiers[name]) for name in sorted(tiers)}
    stored = stored_policies()
    document["policies"] = {
        name: _without_defaults(policy_values(name, stored[name].fields)) for name in sorted(stored)
    }
    if (rule := LockoutRule.current()).pk or is_on():
        document["lockout"] = lockout_values(rule)
    return tomli_w.dumps(document)
