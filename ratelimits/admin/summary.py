"""A saved policy in one sentence: who is counted, and where."""

from django.utils.html import format_html, format_html_join
from django.utils.text import get_text_list
from django.utils.translation import gettext as _

from ratelimits.core import policies as fields
from ratelimits.models.policies import stored_policies
from ratelimits.operations.coverage import part_in_words, whom_it_counts
from ratelimits.operations.policy_effects import covers_unknown_paths, policy_effects, reach_of
from ratelimits.rules.policies import LivePolicy

_MOST_IN_SENTENCE = 5
_IN_EVERY_REQUEST = ("ip", "user_or_ip", "route")


def summary(pk: int) -> str:
    """With all of its endpoints where they are many, and then whatever is amiss."""
    spec = next(fields.parse_policy(name, row.fields)[0] for name, row in stored_policies().items() if row.pk == pk)
    rows = reach_of([spec]).by_policy[spec.name]
    places, in_admin = [str(row) for row in rows if not row.in_admin], [str(row) for row in rows if row.in_admin]
    if len(in_admin) > _MOST_IN_SENTENCE:
        in_admin = [_("%d pages of the admin") % len(in_admin)]
    html = format_html_join("", '<p class="ratelimits-warning">{}</p>', ((each,) for each in policy_effects([spec])))
    places += in_admin
    where = _("to %s") % get_text_list([*places], _("and")) if places else _("wherever the site's code uses it by name")
    if not places and covers_unknown_paths(spec):
        where = _("to any path that it does not exclude")
    elif len(places) > _MOST_IN_SENTENCE:
        where = _("to %d endpoints") % len(rows)
        lines = format_html_join("", "<div>{}</div>", ((place,) for place in places))
        html = format_html("<details><summary>{}</summary>{}</details>{}", _("Show the endpoints"), lines, html)
    return format_html("<div>{}</div>{}", _sentence(spec, where), html)


def _sentence(spec: fields.PolicySpec, where: str) -> str:
    sentences = {
        fields.ENFORCE: _("It limits requests %(where)s: %(how)s."),
        fields.SHADOW: _("It refuses nobody, but watches requests %(where)s: %(how)s."),
        fields.OFF: _("It is off, and would otherwise limit requests %(where)s: %(how)s."),
    }
    how = whom_it_counts(LivePolicy(0, "", spec))
    if needed := [part_in_words(part) for part in spec.per if part not in _IN_EVERY_REQUEST and ":" not in part]:
        how.append(_("not for requests with no %s") % get_text_list([*needed], _("or")))
    if spec.replaced_by:
        how.append(_("not where %s applies") % get_text_list([*spec.replaced_by], _("or")))
    return sentences[spec.mode] % {"where": where, "how": "; ".join(how)}
