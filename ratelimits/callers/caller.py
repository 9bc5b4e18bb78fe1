"""Who is calling: the address, the user, and the key parts that pick a budget."""

import re
from ipaddress import IPv4Address, IPv6Address
from itertools import product
from math import prod
from typing import Any
from uuid import UUID

from django.contrib.auth import get_user_model
from django.core.exceptions import BadRequest, ValidationError
from django.db.models import Model
from django.http import HttpRequest
from django.utils.functional import SimpleLazyObject
from rest_framework.exceptions import AuthenticationFailed, ParseError, UnsupportedMediaType
from rest_framework.request import Request

from ratelimits.callers.fields import MAX_VALUES, fold, read_field
from ratelimits.callers.tiers import tier_by_groups
from ratelimits.conf import Conf, get_conf
from ratelimits.core.addresses import Address, parse_address
from ratelimits.core.errors import quote
from ratelimits.core.policies import ANONYMOUS, ANYONE, SIGNED_IN
from ratelimits.core.rates import MAX_AMOUNT
from ratelimits.core.routes import split_path
from ratelimits.core.subjects import mark
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.matching import RouteMatch
from ratelimits.rules.overrides import LiveOverride
from ratelimits.rules.policies import LivePolicy
from ratelimits.utils.log import logger, report
from ratelimits.utils.urlconf import plain_argument

EVERYONE = "all"
_FIELDS = ("header:", "query:", "body:")
_JWT = re.compile(r"eyJ[\w-]*\.[\w-]*\.[\w.-]*")
_warned: set[str] = set()


def client_address(request: HttpRequest, conf: Conf | None = None) -> Address:
    conf = conf or get_conf()
    forwarded = request.META.get("HTTP_X_FORWARDED_FOR", "")
    if forwarded and not conf.trusted_proxy_count and not _warned:
        _warned.add("forwarded")
        logger.warning(
            "Requests arrive with X-Forwarded-For, which is not believed while RATELIMITS['TRUSTED_PROXY_COUNT'] "
            "is 0. If the site is behind a proxy, set it: until then all callers share the proxy's address."
        )
    return conf.proxies.caller(request.META.get("REMOTE_ADDR") or "", forwarded)


def is_plainly_anonymous(request: Any) -> bool:
    """True where there is no user to load. Asking ``request.user`` costs more, and marks the session as used."""
    user = getattr(request, "user", None) if isinstance(request, HttpRequest) else request
    if type(user) is not SimpleLazyObject:
        return user is None
    load = object.__getattribute__(user, "_setupfunc")
    if getattr(load, "__module__", "") != "django.contrib.auth.middleware":
        return False
    session = request.session
    return not session.accessed and session.session_key is None


def user_mark(pk: str, salt: bytes) -> str:
    """Code may give any key in a user's place. One that cannot be a user's may be a secret, so it is hashed."""
    return mark("user" if pk.isdigit() or _fits_primary_key(pk) else "key", pk, salt)


def _fits_primary_key(text: str) -> bool:
    try:
        return str(get_user_model()._meta.pk.to_python(text)) == text
    except ValidationError:
        return False


def _credential(auth: object) -> str | None:
    """What tells one stored credential from another. None for a self-contained one, which costs nothing to renew."""
    if isinstance(auth, Model):
        return f"{auth._meta.label} {auth.pk}" if isinstance(auth.pk, int) else str(auth.pk)
    if isinstance(auth, bytes):
        auth = auth.decode("latin-1")
    if isinstance(auth, str | int | UUID) and not _JWT.fullmatch(str(auth)):
        return str(auth)
    return None


class Caller:
    """The caller of one request. Until `identify`, only what can be read off the request is known."""

    __slots__ = (
        "_overrides",
        "address",
        "api_error",
        "auth",
        "http",
        "identified",
        "marks",
        "plan",
        "request",
        "rules",
        "user_pk",
    )

    def __init__(self, rules: RuleSet, request: Any = None, plan: RouteMatch | None = None) -> None:
        self.rules, self.request, self.plan = rules, request, plan
        self.http: Any = request._request if isinstance(request, Request) else request
        self.address = None if request is None else client_address(self.http, rules.conf)
        self.marks: dict[str, str | None] = {}
        self.identified = False
        self.user_pk: str | None = None
        self.auth: object = None
        self.api_error: Exception | None = None  # The caller's own fault, which DRF raised while we asked.
        self._overrides: list[LiveOverride] | None = None

    def identify(self, anonymous: bool = False) -> None:
        """``anonymous`` says that there is known to be no user."""
        self.identified, self._overrides = True, None
        try:
            if not anonymous and (user := self.request.user) is not None and user.is_authenticated:
                self.user_pk = str(user if (pk := getattr(user, "pk", None)) is None else pk)
        except Exception as error:  # Sessions or the database are down. A view that needs the user will say so itself.
            self._failed(error, "The request's user cannot be loaded, so it is counted as anonymous.")
        self.auth = getattr(self.http, "auth", None)

    def _failed(self, error: Exception, message: str, *args: str) -> None:
        if (
            isinstance(error, AuthenticationFailed | ParseError | UnsupportedMediaType)
            and self.request is not self.http
        ):
            self.api_error = error
        else:
            report(message, *args, exc_info=True)

    def supply(self, part: str, value: object) -> None:
        """Take a key part's value from code, as the same mark that a request would give."""
        self.identified, salt = True, self.rules.salt
        address = (
            parse_address(str(value).removesuffix("/64"))
            if isinstance(value, str | IPv4Address | IPv6Address)
            else None
        )
        if part == "ip" or (part == "user_or_ip" and address):
            if address is None:
                raise ValueError(f"{quote(value)} is not an address.")
            self.address = address
            self.marks[part] = self._by_address()
        elif part in ("user", "user_or_ip") or (part == "api_key" and hasattr(value, "is_authenticated")):
            self.user_pk = str(getattr(value, "pk", value))
            self.marks[part] = self.marks["user"] = user_mark(self.user_pk, salt)
        elif part == "api_key":
            if (credential := _credential(value)) is None:
                raise ValueError("Give a stored token or its key; for a self-contained token, give its user.")
            self.marks[part] = mark(part, credential, salt)
        elif part.startswith("url:"):
            self.marks[part] = mark(part, plain_argument(value), salt)
        else:
            text = str(getattr(value, "pk", value))
            self.marks[part] = mark(part, (fold(text) or text) if ":" in part else text, salt)

    def is_among(self, who: str) -> bool:
        if who == ANYONE or self.request is None:
            return True
        if who == ANONYMOUS:
            return self.user_pk is None and self.auth is None
        return (self.user_pk if who == SIGNED_IN else self.auth) is not None

    def keys(self, policy: LivePolicy) -> list[str]:
        """The keys to charge: more than one where the view may see any of several values in a field."""
        choices = []
        for part in policy.parts:
            if self._is_field(part):
                choices.append(self._field_marks(part))
            elif found := self.mark(part, policy):
                choices.append([found])
            else:
                return []
        if 0 < prod(map(len, choices)) <= MAX_VALUES:
            return [",".join(marks) or EVERYONE for marks in product(*choices)]
        if policy.enforced:
            raise BadRequest(
                f"The policy {policy.name!r} cannot count this request: it has more than {MAX_VALUES} values "
                f"for {', '.join(policy.parts)}, or a body that is too large or too deeply nested to read."
            )
        return [key] if (key := self.key(policy)) else []

    def key(self, policy: LivePolicy) -> str | None:
        """The marks that pick this caller's own budget, or None if the policy needs a part that it has not got."""
        marks = [found for part in policy.parts if (found := self.mark(part, policy))]
        return ",".join(marks) or EVERYONE if len(marks) == len(policy.parts) else None

    def mark(self, part: str, policy: LivePolicy | None = None) -> str | None:
        if part in self.marks or self.request is None:
            return self.marks.get(part)
        if part == "ip" or (part == "user_or_ip" and self.user_pk is None):
            return self._by_address()
        if part in ("user", "user_or_ip"):
            return None if self.user_pk is None else user_mark(self.user_pk, self.rules.salt)
        if part.startswith("url:"):  # Not remembered: each policy's route may place the name elsewhere.
            return self._or_address(part, self._url_argument(part[4:], policy))
        if self._is_field(part):  # Naming someone else as well must not make their budget the caller's to reset.
            marks = self._field_marks(part)
            return marks[0] if len(marks) == 1 else self._by_address()
        found = self.marks[part] = self._read(part)
        return found

    def _is_field(self, part: str) -> bool:
        return part.startswith(_FIELDS) and part not in self.marks and self.request is not None

    def _field_marks(self, part: str) -> list[str]:
        values = read_field(self.http, self.request, part, self.plan.endpoint if self.plan else None)
        return [self._or_address(part, value) for value in values]

    def _by_address(self) -> str:
        return f"ip:{self.address and self.address.caller}"

    def _or_address(self, part: str, value: str | None) -> str:
        return self._by_address() if value is None else mark(part, value, self.rules.salt)

    def _read(self, part: str) -> str | None:
        if part == "route":
            return self._or_address(part, self.plan.route if self.plan else None)
        if part == "api_key":
            if self.auth is None:
                return None
            credential = _credential(self.auth)
            return self.mark("user_or_ip") if credential is None else mark(part, credential, self.rules.salt)
        try:
            value = self.rules.conf.keys[part](self.request)
            return None if value is None else mark(part, str(getattr(value, "pk", value)), self.rules.salt)
        except Exception as error:  # The site's code: whatever it raises must give no free ride.
            self._failed(error, "The key %r failed or is not in KEYS, so the request is counted by address.", part)
            return self._by_address()

    def _url_argument(self, name: str, policy: LivePolicy | None) -> str | None:
        match = self.http.resolver_match
        if match and match.kwargs.get(name) is not None:
            return plain_argument(match.kwargs[name])
        if self.plan and policy and policy.name in self.plan.matched:
            route, index = self.plan.matched[policy.name]
            if (position := route.position(name)) is not None:
                paths = self.plan.paths(self.http)
                return plain_argument(split_path(paths[min(index, len(paths) - 1)])[position])
        return None

    def cost(self, name: str) -> int:
        try:
            cost = self.rules.conf.costs[name](self.request)
            if not isinstance(cost, int) or cost < 0:
                raise ValueError(f"{quote(cost)} is not a whole number of 0 or more.")
        except Exception as error:  # The site's code: whatever it raises must give no free ride.
            self._failed(error, "The cost %r failed or is not in COSTS, so the request costs 1.", name)
            return 1
        return min(int(cost), MAX_AMOUNT + 1)

    def overrides(self, late: bool = True) -> list[LiveOverride]:
        """Those in force, the user's first. Policies of the early moment see only the address's."""
        index = self.rules.overrides
        if not (late and self.identified and index.identity_kinds):
            return index.find(self.address, ())
        if self._overrides is None:
            self._overrides = index.find(self.address, map(self.mark, index.identity_kinds))
        return self._overrides

    def plan_tier(self) -> tuple[str | None, str]:
        """The tier that no override chose, and what chose it: ``TIER`` or ``group NAME``."""
        if self.request is not None and (choose := self.rules.conf.tier):
            try:
                if tier := choose(self.request):
                    return str(tier), "TIER"
            except Exception as error:  # The site's code.
                self._failed(error, "The TIER function failed, so the ordinary limits apply.")
                return None, ""
        return tier_by_groups(self.user_pk, self.rules.group_tiers)
