"""Check the settings, the policies and the views that name them."""

from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from ratelimits.checks import all_findings, is_failure


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument("--strict", action="store_true", help="fail on any warning")


def run(command: BaseCommand, *, strict: bool, **options: Any) -> None:
    findings = all_findings()
    report = "\n".join(
        f"{finding.id}: {finding.msg}" + (f"\n    {finding.hint}" if finding.hint else "") for finding in findings
    )
    if any(strict or is_failure(finding) for finding in findings):
        raise CommandError(f"The check failed.\n{report}")
    command.stdout.write(f"{report}\nPassed, with warnings." if findings else "No problems found.")
