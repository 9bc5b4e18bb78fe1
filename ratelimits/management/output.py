"""The subcommands' files, and text for a terminal, which nothing that a caller sent can steer."""

import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from ratelimits.core.translation import gettext as _
from ratelimits.engine.activity_documents import Refused
from ratelimits.operations.activity import describe
from ratelimits.operations.history import printable
from ratelimits.operations.policy_file import read_text
from ratelimits.rules.cache import get_rules
from ratelimits.rules.policies import LivePolicy
from ratelimits.utils.times import time_with_zone

# Rows, without --all.
MOST_REFUSALS = 25
MOST_BUDGETS = 200
# Where a spreadsheet would start a formula. In some countries it splits cells at semicolons.
_FORMULA = re.compile(r"(^|;)(?= *[-=+@])")


def open_file(path: str) -> Any:
    """For a ``with`` block, which leaves standard input open."""
    try:
        return nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb")
    except OSError as error:
        raise CommandError(_("%(file)s cannot be read: %(error)s.", file=path, error=error.strerror)) from error


def read_policy_file(path: str) -> str:
    with open_file(path) as file:
        return read_text(file)


def say(command: BaseCommand, *lines: str) -> None:
    for line in lines:
        command.stdout.write(printable(line))


def table(command: BaseCommand, title: str, head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """With no rows, nothing."""
    if cells := [[printable(str(cell)) for cell in row] for row in rows]:
        cells.insert(0, [each.upper() for each in head])
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        say(command, "", title, *(f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in cells))


def as_text_cell(text: str) -> str:
    """For a CSV file. An apostrophe makes a spreadsheet take what follows it as text."""
    return _FORMULA.sub(r"\1'", printable(text))


def local_time(moment: datetime | None) -> str:
    return time_with_zone(moment, "Y-m-d H:i:s")


def policy_label(policy: LivePolicy) -> str:
    return policy.name if policy.enforced else _("%(policy)s (shadow)", policy=policy.name)


def say_more(command: BaseCommand, rows: Sequence[object], most: int | None) -> None:
    if most and len(rows) > most:
        say(command, "  " + _("and %(count)d more, which --all lists", count=len(rows) - most))


def refusals_table(command: BaseCommand, title: str, records: Sequence[Refused], most: int | None) -> None:
    rows = (
        (
            each.name,
            each.refused_by,
            each.record.count,
            each.answer,
            local_time(each.last),
            each.record.route,
            f"{each.record.address} {each.user}",
        )
        for each in describe(get_rules(), records[:most])
    )
    head = _("Counted for"), _("Refused by"), _("Times"), _("Answer"), _("Latest at"), _("Endpoint"), _("Sent by")
    table(command, title, head, rows)
    say_more(command, records, most)
