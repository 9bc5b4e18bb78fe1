"""Say which policies apply to a request, and why the others do not. It spends nothing."""

from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from ratelimits.management.output import say, table
from ratelimits.operations.explain import explain


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument("method", help="such as GET")
    parser.add_argument("path", help="such as /api/items/7, or a whole URL")
    parser.add_argument("subjects", nargs="*", metavar="subject", help="who is calling; with none, an anonymous caller")


def run(command: BaseCommand, method: str, path: str, subjects: list[str], **options: Any) -> None:
    found = explain(method, path, *subjects)
    say(command, f"Endpoint: {found.route}", f"Caller: {str(found.who) or 'anonymous'}", f"Tier: {found.tier}")
    say(command, found.outcome)
    applied = (
        (
            each.policy.name + ("" if each.policy.enforced else " (shadow)"),
            each.limits,
            ", ".join(f"{gauge.left} of {gauge.capacity}" for gauge in each.gauges) or "-",
            each.moment,
            each.because,
        )
        for each in found.applied
    )
    table(command, "Policies that apply", ("POLICY", "LIMITS", "LEFT", "MOMENT", "BECAUSE"), applied)
    table(command, "Policies that do not", ("POLICY", "WHY"), ((policy.name, why) for policy, why in found.others))
    say(command, "", *found.notes)
