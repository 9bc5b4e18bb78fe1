"""Unlocking accounts, and keeping each unlock in the history."""

from typing import Any

from ratelimits import lockout
from ratelimits.lockout.accounts import name_accounts, name_fields
from ratelimits.lockout.service import remove_counters
from ratelimits.models import Change, SignInCounter
from ratelimits.models.overrides import USER_KEY
from ratelimits.models.revision import primary_database
from ratelimits.models.users import key_of
from ratelimits.operations.history import author_key
from ratelimits.utils import hooks


def _record(operator: Any, user: Any, how: str = "") -> None:
    key = key_of(user)
    with hooks.own_queries(primary_database()):
        Change.objects.create(
            user_pk=author_key(operator),
            action=Change.Action.UNLOCK,
            kind=str(SignInCounter._meta.model_name),
            object_pk=key,
            name=USER_KEY + key if user else "(no such account)",  # The name may be a mistyped password.
            values=how,
        )


def other_spellings(user: Any, typed: str) -> dict[str, str]:
    """By counter, what the user may be typing in place of their sign-in name. Only a hash of it is stored."""
    names = [str(getattr(user, field.name) or "") for field in name_fields()]
    names.append(typed.strip().removeprefix("user:"))
    spellings: dict[str, str] = {}
    for name in filter(None, names):
        # Lower case is last, because it names the counter that all cases share on some sites.
        for spelling in (name, name.capitalize(), name.upper(), name.lower()):
            spellings |= dict.fromkeys(name_accounts(spelling), spelling)
    # The name itself may have been counted before it had an account, and that count holds nobody back.
    return {account: spelling for account, spelling in spellings.items() if spelling != user.get_username()}


def unlock_user(user: Any, operator: Any = None, typed: str = "") -> bool:
    """With the user's other spellings. False if there was nothing to clear. ``operator`` is None for a command."""
    user.ratelimits_by_operator = True
    had_misspelt = bool(remove_counters(*other_spellings(user, typed)))
    cleared = lockout.unlock(user) or had_misspelt
    if cleared:
        _record(operator, user)
    return cleared


def unlock_counters(*accounts: str, operator: Any = None) -> bool:
    """For counters that have no user."""
    if cleared := bool(remove_counters(*accounts)):
        _record(operator, None)
    return cleared


def record_other_unlock(user: Any, **kwargs: Any) -> None:
    """Receives ``account_unlocked``."""
    if not hasattr(user, "ratelimits_by_operator"):
        _record(None, user, "by a new password, or by unlock() in the site's code")
