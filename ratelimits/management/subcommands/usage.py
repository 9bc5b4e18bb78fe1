"""Show a caller's tier, overrides, lockout and budgets. It spends nothing."""

from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from ratelimits.management.output import local_time, refusals_table, say, table
from ratelimits.operations.overrides import in_words
from ratelimits.operations.usage import look_up


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument("subject", help="an address or range, a user name or e-mail address, KEY:value or a requestId")


def run(command: BaseCommand, subject: str, **options: Any) -> None:
    usage = look_up(subject)
    say(command, f"Caller: {usage.who}", f"Tier: {usage.tier}")
    if lock := usage.lock:
        state = f"locked until {local_time(lock.locked_until)}" if lock.locked_until else "open"
        say(command, f"Sign-in: {state}, failed attempts: {lock.failures}")
    overrides = ((each.shown_subject, in_words(each), each.reason) for each in usage.overrides)
    table(command, "Overrides", ("SUBJECT", "OVERRIDE", "REASON"), overrides)
    budgets = (
        (
            gauge.policy.name + ("" if gauge.policy.enforced else " (shadow)"),
            f"{gauge.limit.rate} ({gauge.why})" if gauge.why else gauge.limit.rate,
            f"{gauge.left} of {gauge.capacity}",
            f"in {gauge.wait} s" if gauge.wait else "now",
            local_time(gauge.whole_at) if gauge.whole_at else "-",
            gauge.name,
        )
        for gauge in usage.gauges
    )
    table(command, "Budgets", ("POLICY", "LIMIT", "LEFT", "NEXT FITS", "WHOLE AGAIN", "COUNTED FOR"), budgets)
    if usage.left_out or not usage.gauges:
        say(command, f"  and {usage.left_out} more, used less or not at all" if usage.gauges else "No budgets.")
    refusals_table(command, "Recent refusals", usage.refusals)
    say(command, "", *usage.notes)
    if usage.outage:
        raise CommandError(usage.outage)
