"""Print a starter policy file for this site, with its DRF rates and django-axes settings carried over."""

from typing import Any

from django.core.management.base import BaseCommand

from ratelimits.operations.scaffold import starter_file


def run(command: BaseCommand, **options: Any) -> None:
    command.stdout.write(starter_file(), ending="")
