"""The subcommands that look up or help one caller. Each one's docstring is its help."""

import csv
from datetime import date
from typing import Any

from django.core.management.base import BaseCommand, CommandError
from django.utils.translation import ngettext

from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.translation import gettext as _
from ratelimits.lockout.accounts import is_possible, name_accounts
from ratelimits.lockout.pruning import prune
from ratelimits.management.output import (
    MOST_BUDGETS,
    MOST_REFUSALS,
    as_text_cell,
    local_time,
    policy_label,
    refusals_table,
    say,
    say_more,
    table,
)
from ratelimits.models.overrides import find_user
from ratelimits.operations.identity import current_rules, subject_in
from ratelimits.operations.override_effects import override_effects
from ratelimits.operations.overrides import in_words, new_override, remove_overrides, replaced_overrides, set_override
from ratelimits.operations.quotas import QuotaUsage
from ratelimits.operations.sign_in_log import sign_in_log, with_accounts
from ratelimits.operations.unlocking import unlock_counters, unlock_user
from ratelimits.operations.usage import Usage, reset
from ratelimits.utils.batches import batched

_CUSTOMERS_AT_ONCE = 500


def add_subcommands(add: Any) -> None:
    any_subject = "a user name, an e-mail address, an IP address or range, a request ID, or a key such as team:acme"
    parser = add("usage", show_usage)
    whom = parser.add_mutually_exclusive_group()
    whom.add_argument("subject", nargs="?", help=f"{any_subject}; or a text that holds one, such as a whole response")
    whom.add_argument("--policy", metavar="NAME", help="the quota to list with --csv")
    parser.add_argument("--csv", action="store_true", help="list every customer's usage, the largest first")
    parser.add_argument("--on", metavar="DATE", type=date.fromisoformat, help="with --csv: a day in the period")
    parser.add_argument("--all", action="store_true", help="do not shorten the lists")

    parser = add("reset", reset_budgets)
    parser.add_argument("subject", help=any_subject)
    parser.add_argument("--policy", metavar="NAME", help="only this policy's budgets, shared ones too")

    parser = add("override", override)
    parser.add_argument("subject", help="ip:203.0.113.5, ip:203.0.113.0/24, user:alice, api_key:KEY or KEY:value")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--block", action="store_true", help="answer 403")
    action.add_argument("--exempt", action="store_true", help="neither count nor limit")
    action.add_argument("--rate", help="such as 1000/min, or several with commas, or unlimited")
    action.add_argument("--tier", metavar="NAME", help="put the subject in this tier")
    action.add_argument("--remove", action="store_true", help="remove the subject's overrides")
    parser.add_argument("--policy", metavar="NAME", default="", help="for this policy only")
    parser.add_argument("--until", metavar="TIME", default="", help="such as 2h, 7d or '2031-01-31 18:00'")
    parser.add_argument("--reason", default="", help="for other operators")

    add("unlock", unlock_account).add_argument("username", help="a user name, an e-mail address or pk=KEY")
    add("prune", prune_counters)


def _write_customers(command: BaseCommand, usage: QuotaUsage) -> None:
    totals = list(usage.totals)
    writer = csv.writer(command.stdout, lineterminator="\n")
    writer.writerow(["customer", "used", "limit", "plan", "starts", "ends"])
    for batch in batched(totals, _CUSTOMERS_AT_ONCE):
        for each in usage.customers(batch):
            name = as_text_cell(" ".join(each.subjects))
            plan = as_text_cell(each.plan)
            writer.writerow([name, each.used, each.limit, plan, each.record.starts, each.record.ends])


def _write_events(command: BaseCommand, title: str, events: list[Any], most: int | None) -> None:
    rows = (
        (
            account or _("(no such account)"),
            event.address or "-",
            event.get_outcome_display(),
            event.count,
            local_time(event.first_at),
            local_time(event.last_at),
            event.route,
            event.user_agent,
        )
        for event, account in with_accounts(events[:most])
    )
    head = _("Account"), _("Address"), _("Outcome"), _("Times"), _("First"), _("Last"), _("Endpoint"), _("User agent")
    table(command, title, head, rows)
    say_more(command, events, most)


def show_usage(command: BaseCommand, subject: str | None, **options: Any) -> None:
    """Show what holds a caller back, or how much each customer has used of a quota. It spends nothing."""
    if subject is None and options["csv"]:
        _write_customers(command, QuotaUsage(current_rules(), options["policy"], options["on"]))
        return
    if subject is None or options["csv"] or options["on"]:
        raise CommandError(_("Give either a subject, or --policy NAME --csv [--on DATE]."))
    subject = subject_in(subject)
    usage = Usage(subject)
    say(command, _("Caller: %(caller)s", caller=" ".join(usage.subjects)), _("Tier: %(tier)s", tier=usage.tier))
    say(command, *usage.obstacles)
    if usage.is_stranger:
        say(command, _("Nothing is known of %(caller)s: no use, refusal or override.", caller=usage.subjects[0]))
        say(command, *(_("Did you mean %(caller)s?", caller=each) for each in usage.similar))
    elif not (usage.obstacles or usage.stores.outage):
        say(command, _("No lock, block or reached limit was found."))
    sign_ins = (
        (kind, each.failures, local_time(each.locked_until) if each.locked_until else _("not locked"))
        for kind, each in usage.sign_ins
    )
    table(command, _("Failed sign-ins"), (_("What failed"), _("Times in a row"), _("Locked until")), sign_ins)
    for title, events in sign_in_log(usage.who).items():
        _write_events(command, title, list(events), None if options["all"] else MOST_REFUSALS)
    overrides = ((each.shown_subject, in_words(each), each.reason) for each in usage.overrides)
    table(command, _("Overrides"), (_("Applies to"), _("Override"), _("Reason")), overrides)
    most = None if options["all"] else MOST_BUDGETS
    budgets = (
        (
            policy_label(gauge.policy),
            f"{gauge.limit.rate} ({gauge.why})" if gauge.why else gauge.limit.rate,
            _("%(left)d of %(all)d", left=gauge.left, all=gauge.capacity),
            gauge.next_request,
            local_time(gauge.resets_at),
            _("%(name)s (shared)", name=gauge.name) if gauge.shared else gauge.name,
            gauge.amount_used,
        )
        for gauge in usage.gauges[:most]
    )
    head = _("Policy"), _("Limit"), _("Remaining"), _("Next request"), _("Fully reset at"), _("Counted for"), _("Used")
    table(command, _("Budgets"), head, budgets)
    say_more(command, usage.gauges, most)
    refusals_table(command, _("Recent refusals"), usage.refusals, most and MOST_REFUSALS)
    say(command, "", *usage.notes)
    if usage.stores.outage:
        raise CommandError(usage.stores.outage)


def reset_budgets(command: BaseCommand, subject: str, policy: str | None, **options: Any) -> None:
    """Reset a caller's budgets."""
    say(command, *reset(subject, policy or ""))


def override(command: BaseCommand, subject: str, policy: str, until: str, reason: str, **options: Any) -> None:
    """Block or exempt a subject, give it its own rate or a tier, or remove its overrides."""
    if options["remove"]:
        if until or reason:
            raise CommandError(_("--remove takes effect now, and has no --until or --reason."))
        say(command, *remove_overrides(subject, policy))
        return
    action = next(name for name in ("block", "exempt", "rate", "tier") if options[name] not in (None, False))
    rate = options["rate"] or ""
    tier = options["tier"] or ""
    new = new_override(subject, action, rate=rate, tier=tier, policy=policy, until=until, reason=reason)
    replaced = replaced_overrides(new)
    effects = override_effects(new, subject, replaced=replaced)
    say(command, set_override(new, replaced), *effects)


def unlock_account(command: BaseCommand, username: str, **options: Any) -> None:
    """End an account's lock and clear its failed sign-ins."""
    name = username.strip()
    if not name or not is_possible(name):
        raise InvalidValue(_("%(name)s is not a user name.", name=quote(name)))
    bare = name.removeprefix("user:")
    try:
        cleared = unlock_user(find_user(bare), typed=bare)
    except InvalidValue:
        # A backend such as LDAP's may know a name that has no user row yet.
        if not (cleared := unlock_counters(*name_accounts(name), *name_accounts(bare))):
            raise
    message = _("Unlocked %(name)s.") if cleared else _("%(name)s has no lock or failed sign-ins.")
    say(command, message % {"name": quote(name)})


def prune_counters(command: BaseCommand, **options: Any) -> None:
    """Delete the sign-in counters that are no longer needed. The table stays bounded without this."""
    count = prune()
    message = ngettext("Deleted %(count)d sign-in counter.", "Deleted %(count)d sign-in counters.", count)
    say(command, message % {"count": count})
