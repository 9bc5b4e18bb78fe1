"""Print the public page of limits, from the live policies and URLs."""

from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from ratelimits.operations.identity import current_rules
from ratelimits.operations.limits_page import as_markdown, as_page


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument("--format", choices=["markdown", "html"], default="markdown", help="default: markdown")


def run(command: BaseCommand, format: str, **options: Any) -> None:
    write = as_page if format == "html" else as_markdown
    command.stdout.write(write(current_rules()), ending="")
