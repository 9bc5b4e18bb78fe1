"""Charts as SVG, drawn on the server and coloured by ``console.css``."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from ratelimits.operations.activity import Tally, last_hour
from ratelimits.stores.base import StoreError

_HEIGHT = 100
_LEAST = 2  # So that one refusal shows beside a million allowed requests.


def in_words(tally: Tally) -> str:
    counts = {name: f"{count:,}" for name, count in tally._asdict().items()}
    return _("%(allowed)s allowed, %(refused)s refused, %(would_refuse)s would be refused") % counts


def chart(series: Sequence[Tally], kind: str, label: str) -> SafeString:
    """Stacked bars. The label and the totals are its text alternative."""
    peak = max(map(sum, series)) or 1
    shapes = dict.fromkeys(Tally._fields, "")
    for position, point in enumerate(series):
        top = _HEIGHT
        for outcome, count in zip(shapes, point, strict=True):
            if count:
                height = max(round(count / peak * (_HEIGHT - 2 * _LEAST)), _LEAST)
                shapes[outcome] += f"M{position}.1 {top}v-{height}h.8v{height}z"
                top -= height
    return format_html(
        '<svg class="rl-{0}" viewBox="0 0 {1} {2}" preserveAspectRatio="none" role="img" aria-label="{3}">'
        "<title>{3}</title>{4}</svg>",
        kind,
        len(series),
        _HEIGHT,
        f"{label}: {in_words(Tally.total(series))}",
        format_html_join("", '<path class="rl-{}" d="{}"/>', (pair for pair in shapes.items() if pair[1])),
    )


def sparklines(policies: Iterable[Any], noted: Container[int] = ()) -> dict[int, SafeString]:
    """By primary key, each policy's last hour, in one read of the store. While that is unavailable, a dash.

    Those in ``noted`` say so in place of an empty chart, if they never found their key.
    """
    uids = {policy.uid: policy.pk for policy in policies}
    try:
        found, uncounted = last_hour(uids)
    except StoreError:
        return dict.fromkeys(uids.values(), SafeString("&ndash;"))
    lines = {uids[uid]: chart(series, "sparkline", _("Last hour")) for uid, series in found.items()}
    for uid, pk in uids.items():
        if pk in noted and (words := uncounted.in_words(uid)):
            lines[pk] = format_html('<div class="ratelimits-uncounted">{}: {}</div>', _("Last hour"), words)
    return lines
