"""Block or exempt a subject, give it its own rate or a tier, or remove its overrides."""

from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from ratelimits.management.output import say
from ratelimits.operations.overrides import remove_overrides, set_override


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument("subject", help="ip:203.0.113.5, ip:203.0.113.0/24, user:alice or KEY:value")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--block", action="store_true", help="answer 403")
    action.add_argument("--exempt", action="store_true", help="neither count nor limit")
    action.add_argument("--rate", help="such as 1000/min, or several with commas, or unlimited")
    action.add_argument("--tier", metavar="NAME", help="put the subject in this tier")
    action.add_argument("--remove", action="store_true", help="remove the subject's overrides")
    parser.add_argument("--policy", metavar="NAME", default="", help="for this policy only")
    parser.add_argument("--until", metavar="TIME", default="", help="such as 2h, 7d or '2031-01-31 18:00'")
    parser.add_argument("--reason", default="", help="for other operators")


def run(command: BaseCommand, subject: str, policy: str, until: str, reason: str, **options: Any) -> None:
    if options["remove"]:
        if until or reason:
            raise CommandError("--remove takes effect now, and has no --until or --reason.")
        say(command, *remove_overrides(subject, policy))
        return
    action = next(name for name in ("block", "exempt", "rate", "tier") if options[name] not in (None, False))
    rate, tier = options["rate"] or "", options["tier"] or ""
    say(command, *set_override(subject, action, rate=rate, tier=tier, policy=policy, until=until, reason=reason))
