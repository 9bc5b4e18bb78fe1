"""Raising, exempting and blocking one subject, and taking that back."""

from contextlib import suppress
from datetime import datetime, timedelta
from math import isclose
from typing import Any

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone
from django.utils.dateparse import parse_datetime
from django.utils.translation import gettext as _

from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.policies import parse_text
from ratelimits.core.rates import Period
from ratelimits.models import Override, Policy, Tier
from ratelimits.models.overrides import LAST_YEAR, USER_KEY, former_subjects, stored_subject, timestamp
from ratelimits.models.revision import primary_database
from ratelimits.operations.history import Difference, record_change, record_changes
from ratelimits.operations.identity import Identity, current_rules, identify
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.overrides import BLOCK, EXEMPT, GRANT, RATE, TIER
from ratelimits.utils.times import time_with_zone


def parse_until(text: str) -> datetime | None:
    """A length of time such as ``2h``, or an ISO date or time, in the current time zone unless it has an offset."""
    if not (text := parse_text(text, 100)):
        return None
    if not text.isdigit():  # 2027 is not a number of seconds.
        with suppress(InvalidValue):
            return timezone.now() + timedelta(seconds=Period.parse(text.removeprefix("+")).seconds)
    moment = None
    with suppress(ValueError):
        moment = parse_datetime(text.upper())
    if moment is None or moment.year > LAST_YEAR:
        raise InvalidValue(_("%s is not a time. Write one like 1 hour, 7 days or 2031-01-31 18:00.") % quote(text))
    moment = timezone.make_aware(moment) if timezone.is_naive(moment) else moment
    if moment.timestamp() <= timestamp(timezone.now()):
        raise InvalidValue(_("%s is in the past.") % quote(text))
    return moment if settings.USE_TZ else timezone.make_naive(moment, timezone.get_default_timezone())


def overridable(rules: RuleSet, who: Identity) -> str:
    """The subject that an override for this caller would have, or "" if it has none."""
    kinds = ("user", "api_key", *rules.conf.keys, "ip")
    known = [*who.subjects, *([f"user:{who.user.get_username()}"] if who.user else [])]
    if own := [each for kind in kinds for each in known if each.startswith(f"{kind}:")]:
        return next((each for each in own if each in who.subjects), own[0])
    return f"ip:{who.network}" if who.network else ""


def _subject(text: str) -> tuple[str, str]:
    """As an override keeps it, and as it is shown."""
    try:
        return str(stored := stored_subject(text)), text.strip() if stored.kind == "user" else str(stored)
    except InvalidValue:
        if ":" in text:
            raise
    rules = current_rules()
    shown = overridable(rules, identify(rules, text))
    return str(stored_subject(shown)), shown


def find_named(model: type[Policy] | type[Tier], name: str) -> Any:
    if not (name := parse_text(name)):
        return None
    if found := model.objects.filter(name__iexact=name).first():
        return found
    raise InvalidValue(_("There is no %(kind)s %(name)s.") % {"kind": model._meta.verbose_name, "name": quote(name)})


def in_words(override: Override) -> str:
    what = {
        BLOCK: _("blocked"),
        EXEMPT: _("exempt"),
        GRANT: _("%s added") % f"{override.amount:,}",
        RATE: _("own rate %s") % override.rate,
        TIER: _("tier %s") % override.tier,
    }.get(override.action, override.action)
    where = _("under %s") % override.policy if override.policy else _("under all policies")
    if override.expires_at is None:
        return _("%(what)s %(where)s, until removed") % {"what": what, "where": where}
    end = time_with_zone(override.expires_at, "Y-m-d H:i")
    return _("%(what)s %(where)s, until %(end)s") % {"what": what, "where": where, "end": end}


def _end(override: Override) -> float:
    return timestamp(override.expires_at) if override.expires_at else float("inf")


def repeated_override(new: Override) -> Override | None:
    """The subject's newest one, if it says the same. "In 1 hour", sent twice, gives ends some seconds apart."""
    newest = Override.objects.filter(subject=new.subject).first()
    if not newest or not isclose(_end(newest), _end(new), abs_tol=10):
        return None
    is_the_same = newest.history_values() | {"expires_at": None} == new.history_values() | {"expires_at": None}
    return newest if is_the_same else None


def delete_overrides(rows: Any, user: Any) -> list[Override]:
    """Delete those of a queryset, keep each in the history, and return them."""
    gone: list[Override] = list(rows.select_related("policy", "tier"))
    with transaction.atomic(primary_database()):
        record_changes(user, [(each.pk, Difference.of(each, each.history_values(), {})) for each in gone])
        rows.delete()
    return gone


def new_override(
    subject: str, action: str, *, rate: str = "", tier: str = "", policy: str = "", until: str = "", reason: str = ""
) -> Override:
    """A valid, unsaved override from what an operator typed."""
    stored, shown = _subject(subject)
    new = Override(
        subject=stored,
        action=action,
        rate=rate.strip(),
        reason=parse_text(reason),
        tier=find_named(Tier, tier),
        policy=find_named(Policy, policy),
        expires_at=parse_until(until),
    )
    try:
        new.full_clean()
    except ValidationError as error:
        raise InvalidValue(" ".join(error.messages)) from error
    new.shown_subject = shown
    return new


def replaced_overrides(new: Override, user: Any = None) -> list[Override]:
    """The subject's like ones. A rate or tier that outlasts the new one stays, and counts again after it."""
    subjects = [new.subject, *former_subjects(new.subject)]
    alike = list(Override.objects.filter(subject__in=subjects, action=new.action, policy=new.policy))
    longer = [old for old in alike if _end(old) > _end(new)]
    if new.action in (RATE, TIER):
        alike = [old for old in alike if old not in longer]
    if user is None or user.has_perm("ratelimits.change_override"):
        return alike
    if longer and new.action in (BLOCK, EXEMPT):
        message = _("This caller is already %s. To shorten that, you need the permission to change overrides.")
        raise InvalidValue(message % in_words(longer[0]))
    return []  # The new one outlasts them, so they can stay.


def set_override(new: Override, replaced: list[Override], user: Any = None) -> str:
    """Save it in place of the others, and say what was done."""
    with transaction.atomic(primary_database()):
        new.save()
        record_change(user, new, {}, new.history_values())
        delete_overrides(Override.objects.filter(pk__in=[old.pk for old in replaced]), user)
    return f"{new.shown_subject}: {in_words(new)}."


def remove_overrides(subject: str, policy: str) -> list[str]:
    """Remove the subject's overrides: those for one policy, or else all. Grants stay, since they may be paid for."""
    key = parse_text(subject)  # A user who has been deleted has only that left.
    stored, shown = (key, key) if key.startswith(USER_KEY) else _subject(subject)
    rows = Override.objects.filter(subject__in=[stored, *former_subjects(key)]).exclude(action=GRANT)
    if policy:
        rows = rows.filter(policy=find_named(Policy, policy))
    found = delete_overrides(rows, None)
    if not found:
        raise InvalidValue(_("%s has no such override. `usage` lists those in force, a range's too.") % shown)
    return [_("Removed from %(subject)s: %(what)s.") % {"subject": shown, "what": in_words(each)} for each in found]
