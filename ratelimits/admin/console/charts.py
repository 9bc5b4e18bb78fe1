"""Charts as SVG, drawn on the server and coloured by ``console.css``."""

from collections.abc import Iterable, Sequence
from typing import Any

from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from ratelimits.operations.activity import Activity, Tally, by_uid
from ratelimits.rules.cache import get_rules
from ratelimits.stores.base import StoreError

_HEIGHT = 100
_LEAST = 2  # So that one refusal shows beside a million allowed requests.


def chart(series: Sequence[Tally], kind: str, label: str, words: str = "") -> SafeString:
    """Stacked bars. The label and the totals, in these words, are its text alternative."""
    words = words or _("%(allowed)s allowed, %(refused)s refused, %(would_refuse)s would be refused")
    peak = max(map(sum, series)) or 1
    shapes = dict.fromkeys(Tally._fields, "")
    for position, point in enumerate(series):
        top = _HEIGHT
        for outcome, count in zip(shapes, point, strict=True):
            if count:
                height = max(round(count / peak * (_HEIGHT - 2 * _LEAST)), _LEAST)
                shapes[outcome] += f"M{position}.1 {top}v-{height}h.8v{height}z"
                top -= height
    totals = {name: f"{count:,}" for name, count in Tally.total(series)._asdict().items()}
    return format_html(
        '<svg class="rl-{0}" viewBox="0 0 {1} {2}" preserveAspectRatio="none" role="img" aria-label="{3}">'
        "<title>{3}</title>{4}</svg>",
        kind,
        len(series),
        _HEIGHT,
        f"{label}: {words % totals}",
        format_html_join("", '<path class="rl-{}" d="{}"/>', (pair for pair in shapes.items() if pair[1])),
    )


def sparklines(policies: Iterable[Any], *, with_notes: bool = False) -> dict[int, SafeString]:
    """By primary key, each policy's last hour, in one read of the store. While that is unavailable, a dash.

    ``with_notes``, one that never found its key says so in place of an empty chart.
    """
    pks = {policy.uid: policy.pk for policy in policies}
    try:
        hour = Activity({uid: each for uid, each in by_uid(get_rules()).items() if uid in pks}, whole_site=False)
    except StoreError:
        return dict.fromkeys(pks.values(), SafeString("&ndash;"))
    lines = {pk: chart(hour.series_of(uid), "sparkline", _("Last hour")) for uid, pk in pks.items()}
    if with_notes:
        for policy, words in hour.uncounted.items():
            lines[policy.pk] = format_html('<div class="ratelimits-uncounted">{}: {}</div>', _("Last hour"), words)
    return lines
