"""System checks. Importing a module here registers its checks."""

from django.core import checks
from django.core.checks.registry import registry

from ratelimits.checks import lockout, packages, rows, store, wiring  # noqa: F401

# Missing tables and policies. As errors they would stop the `migrate` that creates them.
# Nor should a package that has changed stop the site from starting.
_FAILING_WARNINGS = (packages.CHANGED, rows.UNREADABLE, "ratelimits.W004", "ratelimits.W005")


def all_findings() -> list[checks.CheckMessage]:
    """What our checks find, in the database and the store too, errors first and without what the site has silenced."""
    findings = rows.check_rows(needs_tables=True)
    findings += store.check_stores(has_tables=all(each.id != rows.UNREADABLE for each in findings))
    for check in registry.get_checks(include_deployment_checks=True):
        if check.__module__.startswith(__name__):
            findings += check(app_configs=None, databases=None)
    return sorted((each for each in findings if not each.is_silenced()), key=lambda each: (-each.level, each.id or ""))


def is_failure(finding: checks.CheckMessage) -> bool:
    """Whether the finding fails ``manage.py ratelimits check``."""
    return finding.is_serious() or finding.id in _FAILING_WARNINGS
