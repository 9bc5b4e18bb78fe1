"""Helpers for a site's own tests.

pytest may load this module as a plugin before Django is set up, so the functions import what they need.
"""

import sys
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import tomli_w
from django.apps import apps
from django.db import transaction
from django.test.utils import TestContextDecorator

__all__ = ["RateLimitsMixin", "load_policies", "override_policy", "reset"]

# What a policy file can change, each before those that point to it.
_MODELS = ("Tier", "Policy", "Policy_replaced_by", "Limit", "LockoutRule")


def _require_runner() -> None:
    from ratelimits.contrib.test_runners import under_test

    if not under_test():
        raise RuntimeError("ratelimits.testing works only under Django's test runner or pytest-django.")


def reset() -> None:
    """Clear all counts."""
    from ratelimits.contrib.test_runners import clear_counts, notice_test

    _require_runner()
    notice_test()  # Or the test's first request would clear what the test has set up by then.
    clear_counts()


class _Import(TestContextDecorator):
    """Imports a policy file, and afterwards puts the rows back as they were. The test's own rows stay."""

    def text(self) -> str:
        raise NotImplementedError

    def enable(self) -> None:
        from ratelimits.models.revision import primary_database
        from ratelimits.operations.policy_file import import_policies

        _require_runner()
        self._using = primary_database()
        tables = [apps.get_model("ratelimits", name)._default_manager.using(self._using) for name in _MODELS]
        self._before = [(table, list(table.all())) for table in tables]
        import_policies(self.text())

    def disable(self) -> None:
        from ratelimits.models import Override, Policy

        if transaction.get_connection(self._using).needs_rollback:  # The test's own rollback will do it.
            return
        with transaction.atomic(self._using):
            Policy.objects.update(capped_by=None)
            _, tiers = self._before[0]
            Override.objects.filter(tier__isnull=False).exclude(tier__in=tiers).delete()
            for table, rows in reversed(self._before):
                table.exclude(pk__in=[row.pk for row in rows]).delete()
            for _, rows in self._before:
                for row in sorted(rows, key=lambda row: getattr(row, "capped_by_id", None) is not None):
                    row.save_base(raw=True, using=self._using)


class override_policy(_Import):
    """Set a policy's limits or other fields, creating it if need be: ``override_policy("api", "2/min")``."""

    def __init__(self, name: str, /, *limits: str, **fields: Any) -> None:
        super().__init__()
        self.name = name
        self.fields = {"limits": limits, **fields} if limits else fields

    def text(self) -> str:
        from ratelimits.models import Tier
        from ratelimits.models.policies import stored_policies

        stored = stored_policies().get(self.name)
        fields = (stored.fields if stored else {}) | self.fields
        fields = {name: value for name, value in fields.items() if value is not None}  # TOML has no null.
        known = set(Tier.objects.values_list("name", flat=True))
        tiers: dict[str, Any] = {tier: {} for tier in fields.get("tiers", ()) if tier not in known}
        return tomli_w.dumps({"tiers": tiers, "policies": {self.name: fields}})


class load_policies(_Import):
    """Import the policy file at this path."""

    def __init__(self, path: str | PathLike[str]) -> None:
        super().__init__()
        self.path = Path(path)

    def text(self) -> str:
        return self.path.read_text(encoding="utf-8-sig")


class RateLimitsMixin:
    """For a ``TestCase``: clears all counts before each test, whether or not its ``setUp`` calls ``super()``."""

    def run(self, result: Any = None) -> Any:
        reset()
        return super().run(result)  # type: ignore[misc]


if "pytest" in sys.modules:
    import pytest

    @pytest.fixture
    def reset_ratelimits(django_test_environment: None) -> Callable[[], None]:
        """Clears all counts before the test, and again each time that the test calls it."""
        reset()
        return reset
