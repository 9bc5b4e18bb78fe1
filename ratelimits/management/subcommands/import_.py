"""Apply a policy file: all of it, or nothing."""

import sys
from pathlib import Path
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from ratelimits.operations.policy_file import import_policies, read_text


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a TOML file, or - for standard input")
    parser.add_argument("--dry-run", action="store_true", help="print the difference and change nothing")
    parser.add_argument("--prune", action="store_true", help="delete the policies and tiers that the file leaves out")


def _read(file: str) -> str:
    if file == "-":
        return read_text(sys.stdin.buffer)
    try:
        with Path(file).open("rb") as opened:
            return read_text(opened)
    except OSError as error:
        raise CommandError(f"{file} cannot be read: {error.strerror}.") from error


def run(command: BaseCommand, *, file: str, dry_run: bool, prune: bool, verbosity: int, **options: Any) -> None:
    differences = import_policies(_read(file), dry_run=dry_run, prune=prune)
    if not verbosity:
        return
    for difference in differences:
        command.stdout.write(str(difference))
    count = "1 change" if len(differences) == 1 else f"{len(differences):,} changes"
    if not differences:
        command.stdout.write("No changes.")
    else:
        command.stdout.write(f"Dry run: {count} would be made." if dry_run else f"Imported: {count}.")
