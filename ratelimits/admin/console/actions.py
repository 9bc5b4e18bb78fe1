"""What the buttons of a caller's page do. Each returns what was done, and then any warnings."""

from django.contrib.admin.models import CHANGE, LogEntry
from django.http import HttpRequest
from django.utils.translation import gettext as _

from ratelimits.core.errors import InvalidValue
from ratelimits.core.policies import parse_text
from ratelimits.models import Override
from ratelimits.models.overrides import find_user
from ratelimits.operations.overrides import delete_overrides, in_words, set_override
from ratelimits.operations.unlocking import unlock_user
from ratelimits.operations.usage import reset


def reset_budgets(request: HttpRequest) -> list[str]:
    return reset(request.POST.get("q", ""), request.POST.get("policy", ""), request.user, request.POST.get("budget"))


def add_override(request: HttpRequest) -> list[str]:
    fields = {name: request.POST.get(name, "") for name in ("subject", "action", "policy", "until", "reason")}
    for name in ("rate", "tier"):  # The form has both boxes, whatever the action.
        if fields["action"] == name:
            fields[name] = request.POST.get(name, "")
    return set_override(**fields, user=request.user)


def remove_override(request: HttpRequest) -> list[str]:
    pk = request.POST.get("override", "")
    rows = Override.objects.filter(pk__in=[int(pk)] if pk.isdecimal() and len(pk) < 19 else [])
    if not (gone := delete_overrides(rows, request.user)):
        raise InvalidValue(_("That override has already been removed."))
    return [_("Removed: %s.") % in_words(gone[0])]


def unlock_account(request: HttpRequest) -> list[str]:
    user = find_user(f"pk={parse_text(request.POST.get('user', ''))}")
    unlock_user(user, request.user)
    done = _("Unlocked, and failed sign-ins cleared.")
    LogEntry.objects.log_actions(request.user.pk or 0, [user], CHANGE, done)
    return [done]
