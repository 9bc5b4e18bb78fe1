"""Delete the sign-in counters that are no longer needed. The table stays bounded without this."""

from typing import Any

from django.core.management.base import BaseCommand

from ratelimits.lockout.pruning import prune


def run(command: BaseCommand, **options: Any) -> None:
    count = prune()
    command.stdout.write(f"Deleted {count} sign-in counter{'s' * (count != 1)}.")
