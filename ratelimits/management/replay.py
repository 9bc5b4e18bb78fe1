"""The subcommand that plays access logs. Its docstring is its help."""

import gc
import json
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from django.core.management.base import BaseCommand, CommandError
from django.core.serializers.json import DjangoJSONEncoder

from ratelimits.core.decision import as_datetime
from ratelimits.core.translation import gettext as _
from ratelimits.management.output import local_time, open_file, read_policy_file, say, table
from ratelimits.operations.replay.logs import Logs
from ratelimits.operations.replay.player import Player, assumptions, rules_to_replay
from ratelimits.operations.replay.suggest import suggest
from ratelimits.operations.replay.traffic import Traffic
from ratelimits.operations.scaffold.draft import comment


def add_subcommands(add: Any) -> None:
    parser = add("replay", replay)
    parser.add_argument("paths", nargs="+", metavar="LOG", help="an access log, plain or gzip, or - for standard input")
    parser.add_argument("--policies", metavar="FILE", help="a policy file, in place of the live policies")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--suggest", action="store_true", help="print a policy file that suits the traffic instead")


def replay(command: BaseCommand, *, paths: list[str], policies: str | None, **options: Any) -> None:
    """Report whom the policies would have refused in access logs, or suggest policies. No live count changes."""
    if options["suggest"] and (policies or options["json"]):
        raise CommandError(_("--suggest prints a policy file, so it takes neither --policies nor --json."))
    with ExitStack() as stack:
        rules = rules_to_replay(read_policy_file(policies) if policies else None)
        logs = Logs({path: stack.enter_context(open_file(path)) for path in paths})
        if options["verbosity"] and command.stderr.isatty():
            logs.on_progress = partial(_show_progress, command, logs)
            stack.callback(command.stderr.write, "\r\x1b[K", style_func=str, ending="")
        gc.freeze()  # Or the collector would walk all of the site's modules again and again.
        stack.callback(gc.unfreeze)
        traffic = Traffic(logs, rules)
        player = Player(rules)
        if options["suggest"]:
            draft = suggest(traffic)
        elif not rules.policies:
            raise CommandError(_("There is no policy to replay. Give a file with --policies, or use --suggest."))
        else:
            player.play(traffic)
    notes = [*_notes(traffic, player)]
    reports = {name: _report(player, name) for name in sorted(rules.policies)}
    if options["suggest"]:
        advice = _(
            "A log shows no users, so each limit is per address. These policies are in shadow mode and refuse nobody: "
            'import them, watch `ratelimits activity`, and then change "shadow" to "enforce".'
        )
        command.stdout.write("".join(map(comment, [_summary(logs), *notes, advice])) + f"\n{draft}")
    elif options["json"]:
        report = {"requests": logs.requests, "skipped": logs.skipped, "refused": player.refused, "notes": notes}
        command.stdout.write(json.dumps(report | {"policies": reports}, indent=2, cls=DjangoJSONEncoder))
    else:
        say(command, _summary(logs), *notes)
        _print_policies(command, reports)


def _show_progress(command: BaseCommand, logs: Logs) -> None:
    text = _("%(n)s requests", n=f"{logs.requests:,}")
    if logs.played:  # Until then, the logs are still being read.
        done = logs.played / logs.requests
        text = f"[{'#' * int(30 * done):30}] {done:4.0%}  {text}"
    command.stderr.write(f"\r{text}", style_func=str, ending="")
    command.stderr.flush()


def _summary(logs: Logs) -> str:
    first = local_time(as_datetime(logs.first_ms))
    last = local_time(as_datetime(logs.last_ms))
    return _("Requests: %(n)s, from %(first)s to %(last)s.", n=f"{logs.requests:,}", first=first, last=last)


def _notes(traffic: Traffic, player: Player) -> Iterator[str]:
    logs = traffic.logs
    if logs.skipped:
        yield _("Lines skipped: %(n)s. The first is %(fault)s", n=f"{logs.skipped:,}", fault=logs.first_skipped)
    counted = (
        (traffic.left_out, _("Left out as static files, redirects or preflights, which no policy sees: %(n)s.")),
        (traffic.from_proxies, _("From addresses that may be a proxy's: %(n)s. If so, check TRUSTED_PROXY_COUNT.")),
        (player.logged_refusals, _("Already answered with 429, and played as requests that failed: %(n)s.")),
        (player.blocked, _("Blocked by an override: %(n)s.")),
    )
    yield from (text % {"n": f"{count:,}"} for count, text in counted if count)


def _report(player: Player, name: str) -> dict[str, Any]:
    policy = player.rules.policies[name]
    tally = player.tallies[name]
    return {
        "limits": [str(limit.rate) for limit in policy.limits],
        "allowed": tally.allowed,
        "refused": sum(each.count for each in tally.refused.values()),
        "callers_refused": len(tally.refused),
        "callers_banned": sum(each.bans > 0 for each in tally.refused.values()),
        "callers": [
            {"caller": caller, "refused": each.count, "bans": each.bans, "route": each.route}
            | {"first": as_datetime(each.first_ms), "last": as_datetime(each.last_ms)}
            for caller, each in sorted(tally.refused.items(), key=lambda item: -item[1].count)
        ],
        "nearest": [
            {"caller": caller, "used": round(share * rate.capacity), "limit": str(rate), "at": as_datetime(at)}
            for caller, (share, rate, at) in tally.nearest(5).items()
        ],
        "notes": [*assumptions(policy)],
    }


def _print_policies(command: BaseCommand, policies: dict[str, Any]) -> None:
    rows = (
        (name, ", ".join(each["limits"]), *(f"{each[key]:,}" for key in ("allowed", "refused", "callers_refused")))
        for name, each in policies.items()
    )
    table(command, _("Policies"), (_("Policy"), _("Limits"), _("Allowed"), _("Refused"), _("Callers refused")), rows)
    for name, policy in policies.items():
        refused = (
            (each["caller"], f"{each['refused']:,}", local_time(each["first"]), local_time(each["last"]), each["route"])
            for each in policy["callers"][:10]
        )
        head = [_("Caller"), _("Refused"), _("First"), _("Last"), _("Route")]
        table(command, _("%(policy)s: refused most", policy=name), head, refused)
        banned = sorted((each for each in policy["callers"] if each["bans"]), key=lambda each: -each["bans"])
        title = _("%(policy)s: banned most, of %(n)s in all", policy=name, n=f"{len(banned):,}")
        table(command, title, [_("Caller"), _("Bans")], ((each["caller"], each["bans"]) for each in banned[:10]))
        near = (
            (each["caller"], f"{each['used']:,}", each["limit"], local_time(each["at"])) for each in policy["nearest"]
        )
        head = [_("Caller"), _("Used"), _("Limit"), _("When")]
        table(command, _("%(policy)s: the busiest other callers", policy=name), head, near)
    if notes := [f"  {name}: {note}" for name, policy in policies.items() for note in policy["notes"]]:
        say(command, "", _("What the log cannot tell"), *notes)
