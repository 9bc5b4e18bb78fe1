"""From what an operator types to a caller that the limiter's own code can be asked about."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import product, zip_longest
from typing import Any, Self

from django.utils.translation import gettext as _

from ratelimits.callers import credentials
from ratelimits.callers.caller import UNKNOWN, Caller
from ratelimits.core.addresses import NO_ADDRESS, Address, Network, parse_address
from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.policies import NAMED_PARTS, parse_key_part, parse_text
from ratelimits.core.subjects import MAX_SUBJECT_LENGTH, Subject
from ratelimits.engine.activity_documents import Refused
from ratelimits.models.overrides import USER_KEY, find_user, key_named, stored_subject, user_subject
from ratelimits.operations.activity import SPANS, RefusedCaller, describe, kept_refusals
from ratelimits.operations.simulation import SimulatedCaller, Simulation
from ratelimits.rules.cache import get_cache, get_rules
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.policies import LivePolicy
from ratelimits.stores.base import StoreError

UNKNOWN_ADDRESS = f"ip:{NO_ADDRESS.caller}"
ANY_KEY = "api_key:any"  # The user's token, if there is one.
_SOME_ADDRESS = parse_address("192.0.2.1")
_REQUEST_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])")
_KEY_AND_USER = re.compile(rf"(api_key:#\S{{12}}) ({USER_KEY}\S+)")  # What `without_secret` makes of a user's token.
_WORD = re.compile(r"""[^\s"'`<>()\[\]{},;=\\]+""")
_MAY_BE_KEY = re.compile(r"[\w.-]{20,255}")
_LONGEST_PASTE = 100_000
_MOST_TRIED = 20


def current_rules() -> RuleSet:
    """With the operator's last change in it, whichever worker saved that."""
    get_cache().expire()
    rules = get_rules()
    if not rules.enabled:
        raise InvalidValue(_("Limits are turned off: RATELIMITS['ENABLED'] is false."))
    if (error := get_cache().error) or not rules.matcher.loaded:
        raise InvalidValue(_("The policies cannot be read from the database (has `migrate` run?): %s") % error)
    return rules


def find_policy(rules: RuleSet, name: str) -> LivePolicy:
    for policy in rules.policies.values():
        if policy.name.lower() == name.strip().lower():
            return policy
    raise InvalidValue(_("There is no policy %s.") % quote(name))


@dataclass
class Identity:
    """What the subjects say of a caller."""

    subjects: list[str] = field(default_factory=list)  # Fit to show and to keep: no secret is in clear.
    user: Any = None
    key: Any = None  # The row of an API key.
    network: str = ""  # An address or a range.
    idents: dict[str, str] = field(default_factory=dict)  # By key part.
    own: set[str] = field(default_factory=set)  # The idents that name this caller, and not a group that it is in.
    fields: dict[str, str] = field(default_factory=dict)  # By ident, key parts that may hold the caller's name.
    values: dict[str, str] = field(default_factory=dict)  # By ident, for the operator's eyes only: never to be kept.
    refusal: RefusedCaller | None = None
    sender: str = ""  # Of the refused request, as a subject.

    def __str__(self) -> str:
        return " ".join(self.all_subjects)

    @property
    def all_subjects(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [*self.subjects, self.sender])))

    @property
    def address(self) -> Address | None:
        return parse_address(self.network.partition("/")[0])

    @property
    def is_range(self) -> bool:
        return bool(self.address and self.address.caller != self.network)


def identify(rules: RuleSet, *texts: str) -> Identity:
    """Each text is a subject, an address, a user's name or e-mail address, or the ``requestId`` of a refusal."""
    who = Identity()
    for given in texts:
        text = parse_text(given, MAX_SUBJECT_LENGTH).strip("\ufeff\"' ")
        if _REQUEST_ID.fullmatch(text.lower()) and not user_or_none(text):
            _add_refusal(who, rules, text.lower())
        elif pair := _KEY_AND_USER.fullmatch(text):
            for each in pair.groups():
                _add_subject(who, rules, Subject.parse(each))
            who.sender = who.subjects.pop()  # So that an override is for the key alone.
        elif text == UNKNOWN_ADDRESS:  # Callers on a unix socket, who share one budget.
            who.idents["ip"] = text
            who.own.add(text)
            who.subjects.append(text)
        elif text and ":" not in text and not parse_address(text.partition("/")[0]):
            _add_subject(who, rules, Subject("api_key" if typed_key(text) else "user", text))
        else:
            _add_subject(who, rules, Subject.parse(text))
    return who


def subject_in(pasted: str) -> str:
    """The subject in whatever a customer sent, such as a whole response or a message. It may be an API key."""
    rules = current_rules()
    text = pasted[:_LONGEST_PASTE].strip()
    request_ids = _REQUEST_ID.findall(text.lower())[:_MOST_TRIED]
    if text.lower() in request_ids or typed_key(text):
        return text
    if request_ids and (found := _find_refusal(rules, request_ids)):  # A proxy's ids and ETags look the same.
        return found[0]
    with suppress(InvalidValue):
        identify(rules, text)
        return text
    words = dict.fromkeys(each.strip(".?!").removeprefix("mailto:") for each in _WORD.findall(text))
    words = {each: None for each in words if each.isprintable() and len(each) <= MAX_SUBJECT_LENGTH}
    keys = [each for each in words if _MAY_BE_KEY.fullmatch(each)][:_MOST_TRIED]
    emails = [each for each in words if "@" in each[1:-1]][:_MOST_TRIED]
    if subject := next(filter(typed_key, keys), "") or next(filter(user_or_none, emails), ""):
        return subject
    if request_ids:  # An address beside one is more likely the server's than the caller's.
        raise _not_on_record()
    if subject := next(iter(emails), "") or next(filter(parse_address, words), ""):
        return subject
    if len(text.split()) <= 1:
        return parse_text(text, MAX_SUBJECT_LENGTH)  # Looking it up will say what is wrong with it.
    raise InvalidValue(
        _(
            "This is no user's name, and it holds no request ID, known API key, e-mail address or IP address. "
            "Every refusal has its request ID in the header X-Refused-Request-Id."
        )
    )


def user_or_none(name: str) -> Any:
    with suppress(InvalidValue):
        return find_user(name)
    return None


def typed_key(text: str) -> str:
    """The API key in what an operator typed: after ``api_key:``, or alone if it is a stored key. Empty if none."""
    text = text.strip().strip("\ufeff\"' ")
    kind, colon, value = (piece.strip() for piece in text.partition(":"))
    if colon:
        named = Subject("api_key", value)
        is_hidden = named.is_fingerprint or str(named) == ANY_KEY or _KEY_AND_USER.fullmatch(text)
        return value if kind.lower() == "api_key" and not is_hidden else ""
    return text if text and credentials.find_key(text) and not user_or_none(text) else ""


def without_secret(text: str, *, with_user: bool = False) -> str:
    """The same subject, fit for a URL or a form: an API key goes by its public name or its fingerprint.

    A fingerprint does not tell whose token it is, so ``with_user`` adds the user as a second subject.
    """
    if not (key := typed_key(text)):
        return text
    if not key.isprintable() or len(key) > MAX_SUBJECT_LENGTH or credentials.credential(key) is None:
        raise InvalidValue(_("This is no stored API key. For a self-contained token such as a JWT, give its user."))
    if name := credentials.public_name(row := credentials.find_key(key)):
        return f"api_key:{name}"
    user = with_user and credentials.user_of(row)
    return str(stored_subject(f"api_key:{key}")) + (f" {user_subject(user.pk)}" if user else "")


def _add_subject(who: Identity, rules: RuleSet, subject: Subject) -> None:
    kind, value = subject
    if kind == "ip":
        who.network = value
        who.own.add(str(subject))
    elif kind == "user" and not subject.is_fingerprint:
        who.user = find_user(value)
        subject = Subject(kind, who.user.get_username())
    else:
        if kind.lower() in NAMED_PARTS:
            name, _colon, value = value.partition(":")
            if not value:
                raise InvalidValue(_("Give the name and then the value, as in body:email:ada@example.com."))
            kind = parse_key_part(f"{kind}:{name}")
        else:
            kind = key_named(kind, "route")
        if Subject(kind, value).is_fingerprint:
            who.idents[kind] = value
            if kind == "api_key":
                who.key = _refused_token(rules, value)
        else:
            row = credentials.find_key(value) if kind == "api_key" else None
            who.key = row or who.key
            who.user = who.user or credentials.user_of(row)
            supplied = Caller(rules)
            try:
                supplied.supply(kind, row or value)
            except ValueError as error:
                raise InvalidValue(str(error)) from error
            who.idents[kind] = supplied.idents[kind] or ""
            who.values |= {ident: text for ident, _part, text in supplied.values}
        who.own.add(who.idents[kind])
        if kind == "user":
            who.idents["user_or_ip"] = value
        subject = Subject(kind, value)
        if kind not in rules.conf.keys or rules.conf.hides(subject):
            subject = Subject(kind, (kind == "api_key" and credentials.public_name(who.key)) or who.idents[kind])
    who.subjects.append(str(subject))


def _oauth_tokens(rules: RuleSet, user: Any) -> dict[str, Any]:
    """By their idents."""
    return {credentials.key_ident(token, rules.salt): token for token in credentials.oauth_tokens(user)}


def _refused_token(rules: RuleSet, fingerprint: str) -> Any:
    """The OAuth token behind a fingerprint, which only the record of a refusal can tell."""
    with suppress(StoreError):
        for each in kept_refusals(rules):
            if each.user_pk and fingerprint in each.idents:
                return _oauth_tokens(rules, user_or_none(f"pk={each.user_pk}")).get(fingerprint)
    return None


def _find_refusal(rules: RuleSet, request_ids: Sequence[str]) -> tuple[str, Refused] | None:
    """The first of these that is on record. A week's records are many, so the last day's are tried first."""
    for span in ("day", "week"):
        for request_id, record in product(request_ids, kept_refusals(rules, SPANS[span])):
            if request_id.startswith(record.id):
                return request_id, record
    return None


def _not_on_record() -> InvalidValue:
    return InvalidValue(
        _(
            "No refusal on record has this request ID. A new one shows within a few seconds, and an old one may "
            "have made way for newer ones. Look the caller up by user name, e-mail address or IP address instead."
        )
    )


def _add_refusal(who: Identity, rules: RuleSet, request_id: str) -> None:
    if not (found := _find_refusal(rules, [request_id])):
        raise _not_on_record()
    [refusal] = describe(rules, [found[1]])
    record = refusal.record
    who.refusal = refusal
    who.user = user_or_none(f"pk={record.user_pk}") if record.user_pk else None
    who.network = record.address if record.address != NO_ADDRESS.caller else ""
    policy = refusal.policy if record.status == 429 else None  # A block is noted under the caller.
    if policy:
        who.idents |= zip(policy.parts, record.idents.split(","), strict=False)
    who.subjects += refusal.subjects
    # The other parts of the budget's key, such as a team or a URL's argument, are other callers' too.
    personal = personal_idents(policy, record.idents)
    own = personal | ({f"user:{record.user_pk}"} if record.user_pk else set())
    if who.user and not personal:  # So that an override is for the user who was refused, and not for their team.
        who.subjects.append(refusal.user)
    who.sender = refusal.user or ("" if own or not record.address else f"ip:{record.address}")
    who.own |= own or {who.sender} - {""}


def personal_idents(policy: LivePolicy | None, idents: str) -> set[str]:
    """Those that stand for one user or one credential."""
    pairs = zip_longest(idents.split(","), policy.parts if policy else (), fillvalue="user")
    return {
        ident for ident, part in pairs if part in ("user", "user_or_ip", "api_key") and ident.startswith(("user:", "#"))
    }


class PretendCaller(SimulatedCaller):
    """The site's functions are asked about a request that has the identity's user and address, and no more."""

    def __init__(self, rules: RuleSet, who: Identity) -> None:
        idents = who.idents
        self.oauth_tokens = _oauth_tokens(rules, who.user)
        key = who.key or self.oauth_tokens.get(idents.get("api_key", ""))
        # A user stands for the user's token too.
        auth = key or credentials.sign_in_token(who.user) or idents.get("api_key")
        values = tuple((ident, ident.partition(":")[0], value) for ident, value in who.values.items())
        simulation = Simulation(address=who.address, user=who.user, key=auth, values=values)
        super().__init__(rules, simulation)
        self.unanswered: set[str] = set()  # Those of the site's functions that need a real request.
        self.identify()
        for name in rules.conf.plans.keys() & idents.keys() if who.user else ():
            self.ident(name)  # A refusal has only the key's fingerprint, but its user may give the value again.
        self.unanswered.clear()
        self.idents |= idents
        self.who = who
        self.own = set(who.own)
        self.token_idents = set(self.oauth_tokens)  # Of the user's keys, whose budgets only a search can find.
        if who.user:
            self.token_idents |= credentials.sign_in_idents(who.user, rules.salt) - {self.ident("api_key")}
            self.own |= {self.ident("user") or "", self.ident("api_key") or "", *self.token_idents} - {""}
        self._range = Network.of(who.network) if who.is_range else None
        # With no address given, a key that changes with the address cannot be told.
        elsewhere = SimulatedCaller(rules, replace(simulation, address=who.address or _SOME_ADDRESS))
        for name in rules.conf.keys:
            if name not in idents and self.ident(name) != elsewhere.ident(name):
                self.unanswered.add(name)
        self.idents |= dict.fromkeys(self.unanswered)
        self._tier = tier, why = super().tier()
        # This request has no headers, and does not come from a team, say, just because an operator has named one.
        is_stranger = not (who.user or key) and not rules.conf.keys.keys().isdisjoint(idents)
        needs_request = rules.conf.tier or (who.user and not self.unanswered.isdisjoint(rules.conf.plans))
        if needs_request and (tier is None or (why == "TIER" and is_stranger)):
            self._tier = None, UNKNOWN

    def _failed(self, error: Exception, message: str, *args: str) -> None:
        self.unanswered.add(args[0] if args else "TIER")

    def tier(self) -> tuple[str | None, str]:
        return self._tier

    def owns(self, policy: LivePolicy | None, idents: str) -> bool:
        """Whether a budget is this caller's, and neither shared nor another's. A user's is never an address's."""
        each = idents.split(",")
        if personal_idents(policy, idents):
            each = [ident for ident in each if not ident.startswith("ip:")]
        if self._range:
            return any(map(self._range.holds, _addresses(each)))
        return not self.own.isdisjoint(each)

    def holding(self, policy: LivePolicy, key: str) -> Self:
        """This caller with a budget's address, OAuth token and values of the site's keys, whose overrides count too."""
        moved = copy(self)
        idents = key.split(",")
        moved.address = next(_addresses(idents), self.address)
        moved._overrides = None
        parts = zip(policy.parts, idents, strict=False)
        moved.idents = self.idents | {part: ident for part, ident in parts if part in self.rules.conf.keys}
        for ident in self.oauth_tokens.keys() & idents:
            moved.auth = self.oauth_tokens[ident]
            moved.idents["api_key"] = ident
        return moved


def _addresses(idents: list[str]) -> Iterator[Address]:
    return filter(None, (parse_address(ident[3:].partition("/")[0]) for ident in idents if ident.startswith("ip:")))
