"""A policy as plain values, read from the fields that the file, the admin and the database share."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.rates import AT_ONCE, DAY_SECONDS, UNLIMITED, Period, Rate, check_together, is_unlimited
from ratelimits.core.routes import Route
from ratelimits.core.translation import gettext as _

ENFORCE = "enforce"
SHADOW = "shadow"
OFF = "off"
MODES = (ENFORCE, SHADOW, OFF)

ANYONE = "anyone"
ANONYMOUS = "anonymous"
SIGNED_IN = "signed_in"
API_KEY = "api_key"
WHO = (ANYONE, ANONYMOUS, SIGNED_IN, API_KEY)

REQUESTS = "requests"
ATTEMPTS = "attempts"
SUCCESSES = "successes"
FAILURES = "failures"
BAD_CREDENTIALS = "bad_credentials"
COUNTS = (REQUESTS, ATTEMPTS, SUCCESSES, FAILURES, BAD_CREDENTIALS)

LOCAL = "local"
ALLOW = "allow"
REFUSE = "refuse"
ON_OUTAGE = (LOCAL, ALLOW, REFUSE)

PLAIN_PARTS = ("ip", "user", "user_or_ip", "api_key", "route")
NAMED_PARTS = ("url", "header", "query", "body")
DEFAULT_CODE = "rate_limit_exceeded"

MAX_NAME_LENGTH = 100
MAX_TEXT_LENGTH = 1000
MAX_ITEMS = 1000
MAX_PARTS = 5
MAX_BANS = 10
MAX_PRIORITY = 1_000_000

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]*")
_PART_NAME = re.compile(r"[\w.\[\]-]+")

T = TypeVar("T")


class Fault(NamedTuple):
    """One thing wrong with one policy or tier. ``field`` is a field of the file, or ``tiers.NAME``."""

    policy: str
    field: str
    value: object
    message: str
    kind: str = "Policy"
    cap: tuple[str, str] | None = None  # The field and rate of the wider policy that this one exceeds.

    def __str__(self) -> str:
        value = "" if self.value is None else f" = {quote(self.value)}"
        name = quote(self.policy)
        owner = _("Tier %(name)s", name=name) if self.kind == "Tier" else _("Policy %(name)s", name=name)
        return f"{owner}, {quote(self.field)[1:-1]}{value}: {self.message}"


@dataclass(frozen=True)
class PolicySpec:
    name: str
    description: str = ""
    mode: str = ENFORCE
    routes: tuple[Route, ...] = ()
    exclude: tuple[Route, ...] = ()
    replaced_by: tuple[str, ...] = ()
    per: tuple[str, ...] = ("user_or_ip",)
    who: str = ANYONE
    counts: str = REQUESTS
    statuses: tuple[int, ...] = ()  # With none, every status of that outcome counts.
    count_refused: bool = False
    cost: str = ""
    capped_by: str = ""
    limits: tuple[Rate, ...] = ()
    tiers: Mapping[str, tuple[Rate, ...]] = field(default_factory=dict)  # No rates is `unlimited`.
    code: str = DEFAULT_CODE
    message: str = ""
    show_in_headers: bool = True
    on_outage: str = LOCAL
    durable: bool | None = None  # None leaves it to the limits.
    warn_at: int | tuple[int, ...] | None = None  # A percentage, or several in rising order.
    ban: tuple[Period, ...] = ()

    @property
    def _rates(self) -> Iterator[Rate]:
        """The policy's own and those of every tier."""
        return chain(self.limits, *self.tiers.values())

    @cached_property
    def is_durable(self) -> bool:
        if self.durable is not None:
            return self.durable
        return any(rate.seconds > 7 * DAY_SECONDS for rate in self._rates)

    @property
    def marks(self) -> tuple[int, ...]:
        """The percentages of ``warn_at``, the lowest first."""
        return (self.warn_at,) if isinstance(self.warn_at, int) else self.warn_at or ()

    @property
    def has_slots(self) -> bool:
        return any(rate.window == AT_ONCE for rate in self._rates)

    @property
    def depends_on_outcome(self) -> bool:
        """Whether it takes the view's answer to tell if a request counts."""
        return self.counts not in (REQUESTS, ATTEMPTS)

    @cached_property
    def counts_faults(self) -> bool:
        """Whether a caller who does nothing wrong spends none of it."""
        return self.counts in (FAILURES, BAD_CREDENTIALS)

    def counts_refusal(self, status: int) -> bool:
        """Whether it counts a request that another policy has refused with this status."""
        return self.counts == ATTEMPTS or status in self.statuses

    @property
    def needs_identity(self) -> bool:
        """Whether this policy, leaving ``replaced_by`` aside, must wait for authentication."""
        counts_per_identity = any(part not in ("ip", "route") and ":" not in part for part in self.per)
        return bool(self.who != ANYONE or self.tiers or self.cost or counts_per_identity)

    def to_fields(self) -> dict[str, Any]:
        """Every field as the policy file writes it. `parse_policy` reads this back unchanged."""
        values = {name: getattr(self, name) for name in FIELDS}
        for name in ("routes", "exclude", "replaced_by", "per", "limits"):
            values[name] = [str(item) for item in values[name]]
        values["statuses"] = list(self.statuses)
        if len(self.marks) > 1:
            values["warn_at"] = list(self.marks)
        values["ban"] = [length.as_length() for length in self.ban]
        values["tiers"] = {
            tier: [str(rate) for rate in rates] or [UNLIMITED] for tier, rates in sorted(self.tiers.items())
        }
        return values


FIELDS = tuple(each.name for each in fields(PolicySpec) if each.name != "name")


def parse_text(value: object, longest: int = MAX_TEXT_LENGTH) -> str:
    if not isinstance(value, str):
        raise InvalidValue(_("This must be text, in quotes."))
    if len(value) > longest:
        raise InvalidValue(_("This can have at most %(most)d characters.", most=longest))
    if re.search(r"[\x00\ud800-\udfff]", value):
        raise InvalidValue(_("This holds a character that a database cannot keep."))
    return re.sub(r"\r\n?", "\n", value).strip()


def parse_name(value: object) -> str:
    """The name of a policy, tier, key or cost, or a refusal's code."""
    name = parse_text(value, MAX_NAME_LENGTH)
    if not _NAME.fullmatch(name):
        raise InvalidValue(_("Use letters, digits and _ . : - only, with no spaces."))
    return name


def parse_key_part(value: object) -> str:
    """One entry of ``per``. Whether any other name is in ``KEYS`` is for the site's settings to say."""
    text = parse_text(value, MAX_NAME_LENGTH)
    kind, colon, name = (piece.strip() for piece in text.partition(":"))
    kind = kind.lower()
    if kind in NAMED_PARTS and _PART_NAME.fullmatch(name):
        if kind == "header":
            name = name.lower().replace("_", "-")
        return f"{kind}:{name}"
    if colon or kind in NAMED_PARTS or not _NAME.fullmatch(text):
        parts = ", ".join([*PLAIN_PARTS, *(f"{each}:NAME" for each in NAMED_PARTS)])
        raise InvalidValue(
            _("Requests cannot be counted by this. Use one of %(parts)s, or a name from KEYS.", parts=parts)
        )
    return kind if kind in PLAIN_PARTS else text


def _optional_name(value: object) -> str:
    return parse_text(value) and parse_name(value)


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidValue(_("This must be true or false, without quotes."))
    return value


def _percentages(value: object) -> int | tuple[int, ...] | None:
    """One percentage stays a plain number."""
    if value is None:
        return None
    items = value if isinstance(value, list | tuple) else [value]
    if not all(re.fullmatch("100|[1-9][0-9]?", str(item)) for item in items):
        raise InvalidValue(_("Give a whole number from 1 to 100, or a list of them, with no percent sign."))
    marks = tuple(sorted({int(str(item)) for item in items}))
    return marks[0] if len(marks) == 1 else marks or None


def _choice(choices: tuple[str, ...]) -> Callable[[object], str]:
    def parse(value: object) -> str:
        choice = re.sub("[ -]", "_", parse_text(value).lower())
        if choice not in choices:
            raise InvalidValue(_("This must be one of: %(choices)s.", choices=", ".join(choices)))
        return choice

    return parse


def _route(value: object) -> Route:
    return Route.parse(parse_text(value))


def _rate(value: object) -> Rate:
    text = parse_text(value)
    if is_unlimited(text):
        raise InvalidValue(_("Only a tier or an override can be unlimited, and then it has no other rate."))
    return Rate.parse(text)


def _items(value: object) -> list[str]:
    """A list of texts or whole numbers, one of them alone, or a text with commas."""
    if value is None:
        return []
    items = value if isinstance(value, list | tuple) else [value]
    if len(items) > MAX_ITEMS or not all(type(item) in (str, int) for item in items):
        raise InvalidValue(_("This must be a text or a whole number, or a list of them."))
    parts = [part.strip() for item in items for part in re.split("[,;]", parse_text(str(item)))]
    return [part for part in parts if part]


def _statuses(value: object) -> tuple[int, ...]:
    statuses = " ".join(_items(value)).split()
    if not all(re.fullmatch("[1-5][0-9][0-9]", status) for status in statuses):
        raise InvalidValue(_("Give each status as a number from 100 to 599, such as 404."))
    return tuple(sorted(set(map(int, statuses))))


def _ban(value: object) -> tuple[Period, ...]:
    lengths = tuple(map(Period.parse, _items(value)))
    if len(lengths) > MAX_BANS:
        raise InvalidValue(_("A ban can have at most %(most)d lengths.", most=MAX_BANS))
    if list(lengths) != sorted(lengths, key=lambda length: length.seconds):
        raise InvalidValue(_("Put the shortest ban first, as in 10min, 1h, 1d."))
    return lengths


_SINGLE: dict[str, Callable[[object], object]] = {
    "description": parse_text,
    "mode": _choice(MODES),
    "who": _choice(WHO),
    "counts": _choice(COUNTS),
    "count_refused": _flag,
    "cost": _optional_name,
    "capped_by": _optional_name,
    "code": parse_name,
    "message": parse_text,
    "show_in_headers": _flag,
    "on_outage": _choice(ON_OUTAGE),
    "durable": lambda value: None if value is None else _flag(value),
    "warn_at": _percentages,
    "statuses": _statuses,
    "ban": _ban,
}
_LISTS: dict[str, Callable[[object], object]] = {
    "routes": _route,
    "exclude": _route,
    "replaced_by": parse_name,
    "per": parse_key_part,
}


class _Reader:
    """Reads one policy's fields, and keeps every fault instead of stopping at the first."""

    def __init__(self, policy: str, kind: str = "Policy") -> None:
        self.policy = policy
        self.kind = kind
        self.faults: list[Fault] = []

    def fault(self, name: str, value: object, message: str) -> None:
        self.faults.append(Fault(self.policy, name, value, message, self.kind))

    def unknown(self, name: str, value: object, known: tuple[str, ...]) -> None:
        advice = _("The fields are: %(fields)s.", fields=", ".join(known))
        if near := get_close_matches(name[:MAX_NAME_LENGTH].lower(), known, 1, 0.75):
            advice = _("Did you mean %(field)s?", field=near[0])
        elif isinstance(value, Mapping):
            advice = _("If the name is %(name)s, put it in quotes.", name=quote(f"{self.policy}.{name}"))
        self.fault(name, value, _("There is no such field. %(advice)s", advice=advice))

    def one(self, name: str, value: Any, parse: Callable[[Any], T]) -> T | None:
        try:
            return parse(value)
        except InvalidValue as error:
            self.fault(name, value, str(error))
            return None

    def many(self, name: str, value: object, parse: Callable[[object], T]) -> tuple[T, ...]:
        items = [value] if isinstance(value, str) else value
        if not isinstance(items, list | tuple) or len(items) > MAX_ITEMS:
            self.fault(name, value, _('This must be a list like ["a", "b"], of at most %(n)d items.', n=MAX_ITEMS))
            return ()
        parsed = [self.one(name, item, parse) for item in items]
        return tuple(item for item in parsed if item is not None)

    def rates(self, name: str, value: object) -> tuple[Rate, ...]:
        if value in (None, [], ()):
            self.fault(name, None, _("Give at least one limit, such as 100/min."))
            return ()
        rates = self.many(name, value, _rate)
        self.one(name, value, lambda _: check_together(rates))
        return rates

    def tiers(self, value: object) -> dict[str, tuple[Rate, ...]]:
        if not isinstance(value, Mapping):
            self.fault("tiers", value, _('This must be a table like { pro = ["1000/min"] }.'))
            return {}
        tiers: dict[str, tuple[Rate, ...]] = {}
        for tier, rates in value.items():
            name = self.one("tiers", tier, parse_name)
            if name in tiers:
                self.fault("tiers", tier, _("This tier is given twice."))
            elif name:
                alone = rates[0] if isinstance(rates, list) and len(rates) == 1 else rates
                unlimited = isinstance(alone, str) and is_unlimited(alone)
                tiers[name] = () if unlimited else self.rates(f"tiers.{name}", rates)
        return tiers


def _contradictions(spec: PolicySpec) -> Iterator[tuple[str, str]]:
    if spec.ban and set(spec.per) <= {"route"}:
        yield "ban", _("All callers share this budget, so one of them could get everyone banned. Count per ip or user.")
    if spec.statuses and spec.counts not in (SUCCESSES, FAILURES):
        yield "statuses", _("Only a policy that counts failures or successes can have statuses.")
    elif any((status >= 400) != (spec.counts == FAILURES) for status in spec.statuses):
        yield "statuses", _("Failures have a status of 400 or more, and successes one under 400.")


def parse_policy(name: str, given: Mapping[str, object]) -> tuple[PolicySpec, list[Fault]]:
    """Read a policy's fields. With faults, the spec holds what could be read and must not go live."""
    reader = _Reader(name)
    values: dict[str, Any] = {"limits": reader.rates("limits", given.get("limits"))}
    for key, value in given.items():
        if key in _SINGLE:
            parsed = reader.one(key, value, _SINGLE[key])
            if parsed is not None:
                values[key] = parsed
        elif key in _LISTS:
            values[key] = tuple(dict.fromkeys(reader.many(key, value, _LISTS[key])))
        elif key == "tiers":
            values[key] = reader.tiers(value)
        elif key != "limits":
            reader.unknown(key, value, FIELDS)
    if len(values.get("per", ())) > MAX_PARTS:
        reader.fault("per", given["per"], _("A policy can be counted by at most %(most)d things.", most=MAX_PARTS))
    for key, message in _contradictions(PolicySpec(name, **values)):
        reader.fault(key, given[key], message)
        del values[key]
    return PolicySpec(reader.one("name", name, parse_name) or name, **values), reader.faults


def _group(value: object) -> str:
    name = parse_text(value)
    if not name:
        raise InvalidValue(_("A group's name cannot be empty."))
    return name


def parse_tier(name: str, given: Mapping[str, object]) -> tuple[dict[str, Any], list[Fault]]:
    """Read a tier's fields, as `parse_policy` reads a policy's."""
    reader = _Reader(name, "Tier")
    reader.one("name", name, parse_name)
    groups = reader.many("groups", given.get("groups", []), _group)
    priority = given.get("priority", 0)
    if type(priority) is not int or abs(priority) > MAX_PRIORITY:
        reader.fault("priority", priority, _("This must be a whole number from -%(n)d to %(n)d.", n=MAX_PRIORITY))
    values = {"groups": sorted(set(groups)), "priority": priority}
    for key, value in given.items():
        if key not in values:
            reader.unknown(key, value, tuple(values))
    return values, reader.faults
