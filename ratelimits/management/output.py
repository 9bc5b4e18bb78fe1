"""Text for a terminal, which nothing that a caller sent can steer."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from django.core.management.base import BaseCommand
from django.utils import timezone

from ratelimits.core.translation import gettext as _
from ratelimits.operations.activity import RefusedCaller
from ratelimits.operations.history import printable
from ratelimits.rules.policies import LivePolicy


def say(command: BaseCommand, *lines: str) -> None:
    for line in lines:
        command.stdout.write(printable(line))


def table(command: BaseCommand, title: str, head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """With no rows, nothing."""
    if cells := [[printable(str(cell)) for cell in row] for row in rows]:
        cells.insert(0, [each.upper() for each in head])
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        say(command, "", title, *(f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in cells))


def local_time(moment: datetime) -> str:
    return f"{timezone.localtime(moment):%Y-%m-%d %H:%M:%S %Z}"


def policy_label(policy: LivePolicy) -> str:
    return policy.name if policy.enforced else _("%(policy)s (shadow)", policy=policy.name)


def refusals_table(command: BaseCommand, title: str, refusals: Iterable[RefusedCaller]) -> None:
    rows = (
        (
            each.name,
            each.policy.name if each.policy else "-",
            each.record.count,
            _("would refuse") if each.record.shadow else each.record.status,
            local_time(each.last),
            each.record.route,
            f"{each.record.address} {each.user}",
        )
        for each in refusals
    )
    table(command, title, (_("Caller"), _("Policy"), _("Times"), _("Answer"), _("Last"), _("Route"), _("From")), rows)
