"""The caller of one request, and the idents that pick its budgets: one for each part of a policy's ``per``."""

from collections.abc import Iterable, Sequence
from ipaddress import IPv4Address, IPv6Address
from itertools import product
from math import prod
from typing import Any

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from rest_framework.exceptions import AuthenticationFailed, ParseError, UnsupportedMediaType

from ratelimits.callers import credentials
from ratelimits.callers.addresses import client_address
from ratelimits.callers.fields import MAX_VALUES, fold, read_field
from ratelimits.callers.plans import NO_PLAN, UNKNOWN_PLAN, Plan, find_plan
from ratelimits.callers.tiers import tier_by_groups
from ratelimits.core.addresses import parse_address
from ratelimits.core.errors import quote
from ratelimits.core.policies import ANONYMOUS, ANYONE, SIGNED_IN
from ratelimits.core.rates import MAX_AMOUNT
from ratelimits.core.subjects import ident
from ratelimits.rules.cache import get_rules
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.matching import RouteMatch
from ratelimits.rules.overrides import LiveOverride
from ratelimits.rules.policies import LivePolicy
from ratelimits.utils.internals import is_plainly_anonymous, unwrap
from ratelimits.utils.log import report
from ratelimits.utils.tenants import SEPARATOR, current_schema, local_key, tenant_suffix
from ratelimits.utils.urlconf import plain_argument

EVERYONE = "all"  # The key under a policy that has no key parts.
UNREADABLE = ""  # In place of the key of a request that gives too many values, or a body that cannot be read.
UNKNOWN = "unknown"  # In place of what chose a tier, where only a real request could tell.
FIELD_PARTS = ("header:", "query:", "body:")


def _as_text(value: object) -> str:
    """A row stands for its primary key."""
    return str(getattr(value, "pk", value))


def _fits_primary_key(text: str) -> bool:
    try:
        return text.isdigit() or str(get_user_model()._meta.pk.to_python(text)) == text
    except ValidationError:
        return False


class Caller:
    """Until `identify`, only what can be read off the request is known. Code may `supply` the parts instead."""

    current_request: Any = None  # The one being served, where code charges a key and gives no request.
    _in_any_tenant: tuple[str, ...] = ()  # Idents that the public schema's overrides may name.

    def __init__(self, rules: RuleSet, request: Any = None, match: RouteMatch | None = None) -> None:
        self.rules = rules
        self.request = request  # As the entry point has it, which may be in DRF's wrapper.
        self.http = unwrap(request)  # Django's own.
        self.match = match
        self.tenant = tenant_suffix()  # The decision may go on in an event loop, which knows no tenant.
        self.address = None if request is None else client_address(self.http, rules.conf)
        self.idents: dict[str, str | None] = {}  # By key part, those that were supplied or are costly to read.
        self.identified = False
        self.user_pk: str | None = None
        self.auth: object = None  # The API key.
        self.api_error: Exception | None = None  # The caller's own fault, which DRF raised in the site's code.
        self.missed: tuple[tuple[LivePolicy, str], ...] = ()  # Policies that cannot count it, and the part each lacks.
        self.values: tuple[tuple[str, str, str], ...] = ()  # Each fingerprint that was made, its part and its value.
        self._overrides: list[LiveOverride] | None = None

    def identify(self) -> None:
        """Find the user and the API key. This may authenticate the request, and query the database."""
        self.identified = True
        self._overrides = None
        is_wrapped = self.request is not self.http
        # Django Ninja leaves the user in `auth`. DRF has a place of its own for the user.
        user = None if is_wrapped else getattr(self.http, "auth", None)
        auth_is_user = user is not None and credentials.is_user(user)
        try:
            if not auth_is_user:
                user = self.request.user if is_wrapped or not is_plainly_anonymous(self.http) else None
            if user and user.is_authenticated:
                pk = getattr(user, "pk", None)
                if pk is None:  # It is no model, such as a user that is made from a token's claims.
                    pk = getattr(user, "id", None) or user
                self.user_pk = str(pk)
        except Exception as error:  # Sessions or the database are down. A view that needs the user will say so itself.
            self._failed(error, "The request's user cannot be loaded, so it is counted as anonymous.")
        # The key comes last, since a lazy DRF view authenticates when it is asked for its user.
        self.auth = credentials.api_key(self.http, None if auth_is_user else getattr(self.http, "auth", None))

    def miss(self, policy: LivePolicy, part: str) -> None:
        """Note that a policy lacks a key part: once for a request, however many entry points ask."""
        seen = vars(self.http).setdefault("_ratelimits_missed", set())
        if policy not in seen:
            seen.add(policy)
            self.missed += ((policy, part),)

    def _failed(self, error: Exception, message: str, *args: str) -> None:
        """Log what the site's code raised, unless it is DRF's answer to a bad request, which the view will give."""
        is_callers_fault = isinstance(error, AuthenticationFailed | ParseError | UnsupportedMediaType)
        if is_callers_fault and self.request is not self.http:
            self.api_error = error
        else:
            report(message, *args, exc_info=True)

    def supply(self, part: str, value: object) -> None:
        """Take a key part's value from code, as the same ident that a request would give."""
        self.identified = True
        text = _as_text(value)
        address = isinstance(value, str | IPv4Address | IPv6Address) and parse_address(text.removesuffix("/64"))
        if part == "ip" or (part == "user_or_ip" and address):
            if not address:
                raise ValueError(f"{quote(value)} is not an address.")
            self.address = address
            self.idents[part] = self._by_address()
        elif part in ("user", "user_or_ip") or (part == "api_key" and credentials.is_user(value)):
            self.user_pk = text
            self.idents[part] = self.idents["user"] = self._by_user()
        elif part == "api_key":
            row = isinstance(value, str) and credentials.find_by_secret(value)
            self.auth = row or value
            self.idents[part] = credentials.key_ident(self.auth, self.rules.salt)
        elif part.startswith("url:"):
            self.idents[part] = self._by_value(part, plain_argument(value))
        elif part.startswith(FIELD_PARTS):
            self.idents[part] = self._by_value(part, fold(text) or text)
        else:
            self.idents[part] = self._by_value(part, text)

    def supply_key(self, policy_name: str, per: Sequence[str], key: object) -> None:
        """Take what code gave as ``key=``: a value for each of the parts, in a tuple if there are several."""
        values = key if isinstance(key, tuple) else (key,)
        if per and (len(values) != len(per) or None in values):
            advice = "give request=, or key= with a value for each"
            raise ValueError(f"The policy {policy_name!r} counts per {', '.join(per)}: {advice}.")
        for part, value in zip(per, values, strict=False):
            self.supply(part, value)

    def is_among(self, who: str) -> bool:
        """Whether a policy's ``who`` includes this caller. A key that code gives is always included."""
        if who == ANYONE or self.request is None:
            return True
        if who == ANONYMOUS:
            return self.user_pk is None and self.auth is None
        if who == SIGNED_IN:
            return self.user_pk is not None
        return self.auth is not None

    def keys(self, policy: LivePolicy) -> list[str]:
        """The keys to charge: several where the view may see any of several values, and none if a part is missing."""
        if policy.only_part:
            found = self.ident(policy.only_part)
            return [found] if found else []
        choices = []
        for part in policy.parts:
            if self._is_field(part):
                choices.append(self._field_idents(part))
            elif found := self.ident(part, policy):
                choices.append([found])
            else:
                return []
        combinations = prod(map(len, choices))
        if 0 < combinations <= MAX_VALUES:
            return [",".join(idents) or EVERYONE for idents in product(*choices)]
        return [UNREADABLE]

    def missing_part(self, policy: LivePolicy) -> str:
        """For a policy under which the caller has no key."""
        return next(part for part in policy.parts if not self.ident(part, policy))

    def key(self, policy: LivePolicy) -> str | None:
        """The idents that pick this caller's own budget, or None if the policy needs a part that it has not got."""
        idents = [self.ident(part, policy) or "" for part in policy.parts]
        if not all(idents):
            return None
        return ",".join(idents) or EVERYONE

    def ident(self, part: str, policy: LivePolicy | None = None) -> str | None:
        """What stands for this key part in a budget's key, or None if the caller has no such part."""
        if part in self.idents or self.request is None:
            return self.idents.get(part)
        if part == "ip" or (part == "user_or_ip" and self.user_pk is None):
            return self._by_address()
        if part in ("user", "user_or_ip"):
            return self._by_user()
        if part.startswith("url:"):
            # This is not remembered, because each policy's route may place the name elsewhere.
            value = self.match.argument(self.http, part.removeprefix("url:"), policy) if self.match else None
            return self._by_value(part, value)
        if self._is_field(part):
            # A request that gives several values owns none of them, or it could reset someone else's budget.
            idents = self._field_idents(part)
            return idents[0] if len(idents) == 1 else self._by_address()
        found = self.idents[part] = self._read(part)
        return found

    def _by_address(self) -> str:
        return f"ip:{self.address and self.address.caller}"

    def _by_user(self) -> str | None:
        if self.user_pk is None:
            return None
        # Code may give any key in a user's place. One that cannot be a user's may be a secret, so it is hashed.
        kind = "user" if _fits_primary_key(self.user_pk) else "key"
        return ident(kind, self.user_pk + self.tenant, self.rules.salt)

    @property
    def user_key(self) -> str | None:
        return self.user_pk and self.user_pk + self.tenant

    def _by_value(self, part: str, value: str | None) -> str:
        """The value's fingerprint. A request that gives no value is counted by its address."""
        if value is None:
            return self._by_address()
        suffix = "" if part == "route" else self.tenant
        if suffix:
            self._in_any_tenant += (ident(part, value, self.rules.salt),)
        found = ident(part, value + suffix, self.rules.salt)
        self.values += ((found, part, value + suffix),)
        return found

    def value_of(self, fingerprint: str) -> str | None:
        """The value that a fingerprint was made of, as the site's code gave it."""
        for found, _part, value in self.values:
            if found == fingerprint:
                return value.removesuffix(self.tenant)
        return None

    def _is_field(self, part: str) -> bool:
        return part.startswith(FIELD_PARTS) and part not in self.idents and self.request is not None

    def _field_idents(self, part: str) -> list[str]:
        values = read_field(self.http, self.request, part, self.match.endpoint if self.match else None)
        return [self._by_value(part, value) for value in values]

    def _read(self, part: str) -> str | None:
        if part == "route":
            return self._by_value(part, self.match.route if self.match else None)
        if part == "api_key":
            if self.auth is None:
                return None
            credential = credentials.credential(credentials.as_stored(self.auth))
            return self.ident("user_or_ip") if credential is None else ident(part, credential, self.rules.salt)
        try:
            value = self.rules.conf.keys[part](self.request)
            return None if value is None else self._by_value(part, _as_text(value))
        except Exception as error:  # The site's code: whatever it raises must give no free ride.
            self._failed(error, "The key %r failed or is not in KEYS, so the request is counted by address.", part)
            return self._by_address()

    def cost(self, name: str) -> int:
        try:
            cost = self.rules.conf.costs[name](self.request)
            if not isinstance(cost, int) or cost < 0:
                raise ValueError(f"{quote(cost)} is not a whole number of 0 or more.")
        except Exception as error:  # The site's code: whatever it raises must give no free ride.
            self._failed(error, "The cost %r failed or is not in COSTS, so the request costs 1.", name)
            return 1
        return min(int(cost), MAX_AMOUNT + 1)

    def overrides(self, policy: LivePolicy | None = None) -> list[LiveOverride]:
        """Those in force, the user's first. A policy that is checked before authentication sees only the address's."""
        index = self.rules.overrides
        is_before_authentication = not self.identified or (policy and not policy.needs_identity)
        if is_before_authentication or not index.identity_kinds:
            return index.find(self.address, ())
        if self._overrides is None:
            idents = [*map(self.ident, index.identity_kinds), *self._in_any_tenant]
            if self.auth is not None and "api_key" in index.identity_kinds:
                idents += credentials.other_idents(self.http, self.auth, self.rules.salt)
            self._overrides = index.find(self.address, dict.fromkeys(idents))
        return self._overrides

    def plan(self, name: str, customer: str) -> Plan:
        """The plan of the customer with this ident, under a name in ``PLANS``."""
        if customer.startswith("ip:"):  # The address stands in for the key.
            return NO_PLAN
        if name != "user":
            value = self.value_of(customer)
        elif customer.startswith("user:"):
            value = local_key(customer.removeprefix("user:"))
        else:
            # A long primary key is hashed, so it is known only if it is this caller's.
            value = self.user_pk if customer == self._by_user() else None
        if value is None:  # An operator has only its fingerprint.
            return UNKNOWN_PLAN
        return find_plan(name, self.rules.conf.plans[name], (customer, current_schema()), value)

    def tier(self) -> tuple[str | None, str]:
        """The tier that no override or plan chose, and what chose it: ``TIER`` or ``group NAME``."""
        choose = self.rules.conf.tier
        if choose and self.request is not None:
            try:
                if tier := choose(self.request):
                    return str(tier), "TIER"
            except Exception as error:  # The site's code.
                self._failed(error, "The TIER function failed, so the ordinary limits apply.")
                return None, ""
        if self.user_pk is None or not self.rules.group_tiers:
            return None, ""
        return tier_by_groups(self.user_pk, self.user_key, self.rules.group_tiers)


def idents_for(policy_name: str, key: object, recorded_per: Iterable[str]) -> str:
    """The idents in the budget of this ``key=``. For a policy that is gone, its records say what it was counted per."""
    rules = get_rules()
    policy = rules.policies.get(policy_name)
    if policy:
        per = policy.spec.per
    else:
        per = tuple(part for text in recorded_per for part in text.partition(SEPARATOR)[0].split(",") if part)
    caller = Caller(rules)
    caller.supply_key(policy_name, per, key)
    return ",".join(caller.idents[part] or "" for part in sorted(per)) or EVERYONE
