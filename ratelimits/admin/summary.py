"""A saved policy in one sentence: who is counted, and where."""

from collections.abc import Iterable

from django.utils.html import format_html, format_html_join
from django.utils.text import get_text_list
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ratelimits.core import policies as fields
from ratelimits.models.policies import stored_policies
from ratelimits.operations.policy_effects import Reach, policy_effects

_MOST_IN_SENTENCE = 5


def budgets_in_words(parts: Iterable[str]) -> str:
    plain = {
        "user_or_ip": _("user (or IP address, if not signed in)"),
        "ip": _("IP address"),
        "user": _("signed-in user"),
        "api_key": _("API key"),
        "route": _("endpoint"),
    }
    named = {
        "url": _("“%s” in the URL"),
        "header": _("“%s” header"),
        "query": _("“%s” in the query string"),
        "body": _("“%s” in the body"),
    }
    split = (part.partition(":") for part in parts)
    words = [named[kind] % name if kind in named else plain.get(kind, kind) for kind, _colon, name in split]
    return str(get_text_list([*words], _("and")))


def summary(pk: int) -> str:
    """With all of its endpoints where they are many, and then whatever is amiss."""
    spec = next(fields.parse_policy(name, row.fields)[0] for name, row in stored_policies().items() if row.pk == pk)
    rows = Reach.of([spec]).endpoints[spec.name]
    places = [str(row) for row in rows if not row.in_admin] + [_("the admin")] * any(row.in_admin for row in rows)
    where = _("to %s") % get_text_list([*places], _("and")) if places else _("wherever the site's code uses it by name")
    html = format_html_join("", '<p class="ratelimits-stale">{}</p>', ((effect,) for effect in policy_effects([spec])))
    if len(places) > _MOST_IN_SENTENCE:
        where = ngettext("to %d endpoint", "to %d endpoints", len(places)) % len(places)
        lines = format_html_join("", "<div>{}</div>", ((place,) for place in places))
        html = format_html("<details><summary>{}</summary>{}</details>{}", _("Show the endpoints"), lines, html)
    return format_html("<div>{}</div>{}", _sentence(spec, where), html)


def _sentence(spec: fields.PolicySpec, where: str) -> str:
    what = {
        fields.REQUESTS: _("all requests"),
        fields.SUCCESSES: _("successful requests"),
        fields.FAILURES: _("failed requests"),
        fields.BAD_CREDENTIALS: _("wrong passwords, tokens and keys"),
    }
    who = {
        fields.ANYONE: _("anyone"),
        fields.ANONYMOUS: _("anonymous callers"),
        fields.SIGNED_IN: _("signed-in users"),
        fields.API_KEY: _("callers with an API key"),
    }
    sentences = {
        fields.ENFORCE: _("It limits %(what)s from %(who)s %(where)s, %(how)s."),
        fields.SHADOW: _("It refuses nobody, but counts %(what)s from %(who)s %(where)s, %(how)s."),
        fields.OFF: _("It is off, and would otherwise limit %(what)s from %(who)s %(where)s, %(how)s."),
    }
    how = _("separately for each %s") % budgets_in_words(spec.per) if spec.per else _("in one budget that all share")
    if spec.replaced_by:
        how = _("%(how)s, except where %(policies)s applies") % {
            "how": how,
            "policies": get_text_list([*spec.replaced_by], _("or")),
        }
    return sentences[spec.mode] % {"what": what[spec.counts], "who": who[spec.who], "where": where, "how": how}
