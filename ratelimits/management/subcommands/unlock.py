"""End an account's lock and clear its failed sign-ins."""

from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from ratelimits.core.errors import InvalidValue, quote
from ratelimits.lockout import unlock
from ratelimits.lockout.accounts import is_possible, name_accounts
from ratelimits.lockout.service import remove_counters
from ratelimits.models.overrides import find_user


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument("username", help="a user name, an e-mail address or pk=KEY")


def run(command: BaseCommand, username: str, **options: Any) -> None:
    name = username.strip()
    if not name or not is_possible(name):
        raise InvalidValue(f"{quote(name)} is not a user name.")
    try:
        cleared = unlock(find_user(name))
    except InvalidValue:
        # A backend such as LDAP's may know a name that has no user row yet.
        if not (cleared := bool(remove_counters(*name_accounts(name)))):
            raise
    command.stdout.write(f"Unlocked {quote(name)}." if cleared else f"{quote(name)} has no lock or failed sign-ins.")
