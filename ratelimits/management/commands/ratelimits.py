import os
import sys
from argparse import SUPPRESS
from copy import copy
from importlib import import_module
from io import TextIOWrapper
from pkgutil import iter_modules
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import Error

from ratelimits.core.errors import InvalidValue
from ratelimits.management import subcommands
from ratelimits.stores.base import StoreError


class Command(BaseCommand):
    help = "Import, export, check and operate the site's rate limits."
    # These commands mend what the checks find, so the checks must not stand in their way.
    requires_system_checks = []

    def add_arguments(self, parser: CommandParser) -> None:
        # Django's own options, such as --settings, may follow the subcommand too.
        common = [copy(action) for action in parser._actions if action.dest != "help"]
        parsers = parser.add_subparsers(dest="subcommand", required=True, metavar="SUBCOMMAND")
        for found in iter_modules(subcommands.__path__):
            module = import_module(f"{subcommands.__name__}.{found.name}")
            own = parsers.add_parser(found.name.rstrip("_"), help=module.__doc__, description=module.__doc__)
            own.set_defaults(run=module.run)
            for action in common:
                action.default = action.help = SUPPRESS
                own._add_action(action)
            if hasattr(module, "add_arguments"):
                module.add_arguments(own)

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
        except (InvalidValue, ImproperlyConfigured) as error:
            raise CommandError(str(error)) from error
        except StoreError as error:
            raise CommandError(f"The store cannot be reached: {error}") from error
        except Error as error:
            raise CommandError(f"The database cannot be used (has `migrate` run?): {error}") from error
