"""Show the store, its latency, the snapshot's age and what the checks find."""

from typing import Any

from django.core.management.base import BaseCommand, CommandError

from ratelimits.checks import all_findings, is_failure
from ratelimits.management.output import say
from ratelimits.operations.status import FAILING, status


def run(command: BaseCommand, **options: Any) -> None:
    facts, findings = status(), all_findings()
    say(command, *(f"{fact.label}: {fact.text}" for fact in facts))
    say(command, *([f"Check {each.id}: {each.msg}" for each in findings] or ["Checks: all pass"]))
    failing = [fact.label for fact in facts if fact.level == FAILING]
    if failing := failing + [str(each.id) for each in findings if is_failure(each)]:
        raise CommandError(f"Not healthy: {', '.join(failing)}.")
