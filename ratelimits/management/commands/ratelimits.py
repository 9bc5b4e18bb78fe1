import os
import sys
from argparse import SUPPRESS
from io import TextIOWrapper
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import Error

from ratelimits.core.errors import InvalidValue
from ratelimits.core.translation import gettext as _
from ratelimits.management import callers, monitoring, policies, replay
from ratelimits.stores.base import StoreError


class Command(BaseCommand):
    help = "Import, export, check and operate the site's rate limits."
    # These commands fix what the checks find, so the checks must not stand in their way.
    requires_system_checks = []

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        self.base_options = CommandParser(add_help=False)
        return super().create_parser(prog_name, subcommand, **kwargs)

    def add_base_argument(self, parser: CommandParser, *args: Any, **kwargs: Any) -> None:
        """Django's own options, such as --settings, may follow the subcommand too."""
        super().add_base_argument(parser, *args, **kwargs)
        kwargs.update(default=SUPPRESS, help=SUPPRESS)
        self.base_options.add_argument(*args, **kwargs)

    def add_arguments(self, parser: CommandParser) -> None:
        parsers = parser.add_subparsers(dest="subcommand", required=True, metavar="SUBCOMMAND")

        def add(name: str, run: Any) -> CommandParser:
            own = parsers.add_parser(name, help=run.__doc__, description=run.__doc__, parents=[self.base_options])
            own.set_defaults(run=run)
            return own

        for module in (policies, replay, callers, monitoring):
            module.add_subcommands(add)

    def run_from_argv(self, argv: list[str]) -> None:
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # A policy file is UTF-8 whatever the locale.
        super().run_from_argv(argv)

    def handle(self, *args: Any, run: Any, **options: Any) -> None:
        try:
            run(self, **options)
            self.stdout.flush()
        except BrokenPipeError:  # As in `export | head`. Python would flush again at exit, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        except (InvalidValue, ImproperlyConfigured, OSError) as error:
            raise CommandError(str(error)) from error
        except StoreError as error:
            raise CommandError(_("The store cannot be reached: %(error)s", error=error)) from error
        except Error as error:
            raise CommandError(_("The database cannot be used (has `migrate` run?): %(error)s", error=error)) from error
