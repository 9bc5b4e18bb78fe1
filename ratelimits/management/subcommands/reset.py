"""Make a caller's budgets whole."""

from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from ratelimits.management.output import say
from ratelimits.operations.usage import reset


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument("subject", help="an address or range, a user name or e-mail address, KEY:value or a requestId")
    parser.add_argument("--policy", metavar="NAME", help="only this policy's budgets, shared ones too")


def run(command: BaseCommand, subject: str, policy: str | None, **options: Any) -> None:
    say(command, *reset(subject, policy or ""))
