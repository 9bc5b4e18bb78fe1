"""Show what each policy has allowed and refused, and whom it refused, over all workers."""

from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from ratelimits.management.output import refusals_table, say, table
from ratelimits.operations.activity import SPANS, activity
from ratelimits.operations.budgets import find_source
from ratelimits.operations.identity import current_rules, find_policy


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument("--last", choices=list(SPANS), default="hour", help="how far back to look (default: hour)")
    parser.add_argument("--policy", metavar="NAME", help="only this policy")


def run(command: BaseCommand, last: str, policy: str | None, **options: Any) -> None:
    rules = current_rules()
    found = activity(rules, SPANS[last], find_policy(rules, policy) if policy else None)
    rows = [(each.name if each else "(blocks)", each.spec.mode if each else "-", *t) for each, t in found.policies]
    if not rows:
        say(command, f"No request was counted in the last {last}.")
    table(command, str(found.span.label), ("POLICY", "MODE", "ALLOWED", "REFUSED", "WOULD REFUSE"), rows)
    refusals_table(command, "Refused most", found.most_refused)
    refusals_table(command, "Recent refusals", found.recent)
    say(command, "", *find_source().notes)
