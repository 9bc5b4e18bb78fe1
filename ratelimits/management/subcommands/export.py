"""Write the policies, tiers and lockout rule to standard output, as a policy file."""

from typing import Any

from django.core.management.base import BaseCommand

from ratelimits.operations.policy_file import export_policies


def run(command: BaseCommand, **options: Any) -> None:
    command.stdout.write(export_policies())
