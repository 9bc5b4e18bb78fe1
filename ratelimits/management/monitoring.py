"""The subcommands that report on the whole site and change nothing. Each one's docstring is its help."""

from typing import Any

from django.core.management.base import BaseCommand, CommandError

from ratelimits.checks import all_findings, is_failure
from ratelimits.core.translation import gettext as _
from ratelimits.management.output import MOST_REFUSALS, local_time, policy_label, refusals_table, say, say_more, table
from ratelimits.operations.activity import SPANS, Activity, by_uid
from ratelimits.operations.budgets import Stores, bans_in_force
from ratelimits.operations.coverage import CREDENTIALS
from ratelimits.operations.explain import explain
from ratelimits.operations.identity import current_rules, find_policy
from ratelimits.operations.sign_in_activity import SignInActivity, is_logged
from ratelimits.operations.status import FAILING, status
from ratelimits.rules.policies import LivePolicy


def add_subcommands(add: Any) -> None:
    add("check", run_checks).add_argument("--strict", action="store_true", help="fail on any warning")
    add("status", show_status)

    parser = add("activity", show_activity)
    parser.add_argument("--last", choices=list(SPANS), default="hour", help="how far back to look (default: hour)")
    parser.add_argument("--policy", metavar="NAME", help="only this policy")
    parser.add_argument("--all", action="store_true", help="do not shorten the lists of callers")

    parser = add("explain", explain_request)
    parser.add_argument("method", help="such as GET")
    parser.add_argument("path", help="such as /api/items/7, or a whole URL")
    callers = "a user, an IP address, api_key:KEY or KEY:value; with none, the caller is anonymous"
    parser.add_argument("subjects", nargs="*", metavar="caller", help=callers)
    parser.add_argument("--credential", choices=list(CREDENTIALS), default="", help="how the user signs in")
    parser.add_argument("--header", action="append", default=[], metavar="'NAME: VALUE'", help="may be repeated")
    parser.add_argument("--body", default="", help="JSON or form data")


def run_checks(command: BaseCommand, *, strict: bool, **options: Any) -> None:
    """Check the settings, the policies and the views that name them."""
    findings = all_findings()
    report = "\n".join(f"{each.id}: {each.msg}" + (f"\n    {each.hint}" if each.hint else "") for each in findings)
    if any(strict or is_failure(each) for each in findings):
        raise CommandError(_("The check failed.") + f"\n{report}")
    command.stdout.write(f"{report}\n" + _("Passed, with warnings.") if findings else _("No problems found."))


def show_status(command: BaseCommand, **options: Any) -> None:
    """Show where counts are kept, whether that store is healthy, and what the checks find."""
    facts = status()
    findings = all_findings()
    say(command, *(f"{fact.label}: {fact.text}" for fact in facts))
    checks = [_("Check %(id)s: %(message)s", id=each.id, message=each.msg) for each in findings]
    say(command, *(checks or [_("Checks: all pass")]))
    failing = [fact.label for fact in facts if fact.level == FAILING]
    failing += [str(each.id) for each in findings if is_failure(each)]
    if failing:
        raise CommandError(_("Not healthy: %(parts)s.", parts=", ".join(failing)))


def show_activity(command: BaseCommand, last: str, policy: str | None, **options: Any) -> None:
    """Show what each policy has allowed and refused, and whom it refused, over all workers."""
    rules = current_rules()
    only = find_policy(rules, policy) if policy else None
    found = Activity(by_uid(rules, only), SPANS[last], whole_site=not only)
    modes = {"enforce": _("enforce"), "shadow": _("shadow"), "off": _("off")}
    rows = [
        (each.name, modes[each.spec.mode], *tally) if isinstance(each, LivePolicy) else (each, "-", *tally)
        for each, tally in found.policies
    ]
    if rows:
        totals = _("Requests: %(allowed)d allowed, %(refused)d refused, %(would_refuse)d would be refused")
        say(command, totals % found.total._asdict(), *(f"  {answer}: {count}" for answer, count in found.answers))
    else:
        say(command, _("No request was counted in this time."))
    head = _("Policy"), _("Mode"), _("Allowed"), _("Refused"), _("Would be refused")
    table(command, str(found.span.label), head, rows)
    say(command, *(_("Policy %(name)s", name=each.name) + f": {words}" for each, words in found.uncounted.items()))
    most = None if options["all"] else MOST_REFUSALS
    bans = bans_in_force(rules, only)
    banned = ((each.name, each.policy.name, each.why, local_time(each.banned_until)) for each in bans[:most])
    table(command, _("Bans in force"), (_("Caller"), _("Policy"), _("State"), _("Banned until")), banned)
    say_more(command, bans, most)
    refusals_table(command, _("Refused most"), found.most_refused, most)
    if found.most_refused:
        say(command, "  " + _("Counted since %(time)s.", time=local_time(found.most_refused_since)))
    if found.unlisted:
        say(command, "  " + _("Refusals of callers who were too many to keep: %(count)d.", count=found.unlisted))
    refusals_table(command, _("Recent refusals"), found.recent, most)
    if is_logged() and not only:
        _show_sign_ins(command, SignInActivity(found.span, most))
    say(command, "", *Stores().notes)


def _show_sign_ins(command: BaseCommand, found: SignInActivity) -> None:
    totals = _("Sign-ins: %(allowed)d succeeded, %(refused)d failed") % found.total._asdict()
    say(command, "", f"{totals} ({found.span.label})")
    if found.is_partial:
        say(command, _("There are too many to read, so the lists cover only the newest."))
    title = _("Possible takeovers: %(count)d", count=found.takeover_count)
    table(command, title, (_("Account"), _("Address"), _("Failures on others")), found.takeovers)
    head = _("Address"), _("Failures"), _("Accounts tried"), _("Failures on unknown names")
    table(command, _("Addresses that fail most"), head, found.addresses)


def explain_request(command: BaseCommand, method: str, path: str, subjects: list[str], **options: Any) -> None:
    """Say what a request would get now, which policies apply to it, and why the others do not. It spends nothing."""
    headers = "\n".join(options["header"])
    found = explain(method, path, *subjects, credential=options["credential"], headers=headers, body=options["body"])
    say(command, _("Endpoint: %(route)s", route=found.match.route), _("Caller: %(caller)s", caller=found.caller))
    say(command, _("Tier: %(tier)s", tier=found.tier), found.outcome, *(f"  {case}" for case in found.cases))
    arguments = {"address": "ip:ADDRESS", "credential": "--credential", "headers": "--header", "body": "--body"}
    missing = ((each.what, arguments.get(each.field, "-"), each.advice) for each in found.missing)
    table(command, _("Not given"), (_("What"), _("Argument"), _("Why")), missing)
    applied = (
        (
            policy_label(each.policy),
            each.limits,
            ", ".join(_("%(left)d of %(all)d", left=gauge.left, all=gauge.capacity) for gauge in each.gauges) or "-",
            each.checked,
            each.because,
        )
        for each in found.applied
    )
    table(command, _("Policies that apply"), (_("Policy"), _("Limits"), _("Left"), _("Checked"), _("Why")), applied)
    others = ((each.name, why) for each, why in found.others)
    table(command, _("Policies that do not apply"), (_("Policy"), _("Why")), others)
    say(command, "", *found.notes)
