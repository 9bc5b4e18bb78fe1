"""The ``RATELIMITS`` setting: read lazily, checked once, and read again under ``override_settings``."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache, cached_property, partial
from inspect import iscoroutinefunction
from os import PathLike, fspath
from os.path import expanduser, isdir
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.module_loading import import_string
from redis.connection import parse_url

from ratelimits.core.addresses import UNIX, Proxies
from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.policies import NAMED_PARTS, PLAIN_PARTS, parse_name
from ratelimits.core.routes import Route
from ratelimits.core.subjects import Subject

MAX_PROXIES = 20
PRIVATE_NETWORKS = (
    *("127.0.0.0/8", "::1", UNIX),
    *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"),
    *("169.254.0.0/16", "fe80::/10", "100.64.0.0/10"),  # Link-local and shared, where platforms put their proxies.
)


@dataclass(frozen=True)
class Conf:
    """The setting's keys in lower case, with dotted paths imported."""

    enabled: bool = True
    cache: str | None = None
    cluster: str | None = None
    local_path: str | None = None
    timeout: float = 0.25
    trusted_proxy_count: int | None = None  # None if NUM_PROXIES does not give it either.
    trusted_proxies: tuple[str, ...] = PRIVATE_NETWORKS
    keys: Mapping[str, Callable[[Any], str | int | None]] = field(default_factory=dict)
    readable_keys: frozenset[str] = frozenset()
    costs: Mapping[str, Callable[[Any], int]] = field(default_factory=dict)
    tier: Callable[[Any], str | None] | None = None
    plans: Mapping[str, Callable[[str], object]] = field(default_factory=dict)
    find_account: Callable[[Any, dict[str, Any]], Any] | None = None
    sign_in_log_days: int = 30
    responders: Mapping[Route, type[Any]] = field(default_factory=dict)

    @cached_property
    def proxies(self) -> Proxies:
        return Proxies(self.trusted_proxy_count or 0, self.trusted_proxies)

    def hides(self, subject: Subject) -> bool:
        """Whether a key's value is kept only as a fingerprint, wherever it comes from."""
        return subject.may_be_secret and subject.kind not in self.readable_keys


def _require(holds: bool, wanted: str) -> None:
    if not holds:
        raise InvalidValue(f"It must be {wanted}.")


def _enabled(value: Any) -> Any:
    _require(isinstance(value, bool), "True or False")
    return value


def _cache(value: Any) -> Any:
    _require(isinstance(value, str) and value in settings.CACHES, f"one of {', '.join(settings.CACHES)}")
    return value


def _cluster(value: Any) -> Any:
    _require(isinstance(value, str) and value.startswith(("redis://", "rediss://")), "a redis:// URL")
    try:
        options = parse_url(value)  # type: ignore[no-untyped-call]
    except ValueError:  # Its message may quote a password.
        raise InvalidValue("It must be a redis:// URL with a valid host, port and options.") from None
    _require(not options.get("db"), "a URL of database 0, the only one that a cluster has")
    return value


def _local_path(value: Any) -> Any:
    _require(isinstance(value, str | PathLike) and bool(fspath(value)), "the path of a file")
    path = expanduser(value)
    _require(isinstance(path, str) and "\0" not in path and not isdir(path), "the path of a file")
    return path


def _timeout(value: Any) -> Any:
    _require(type(value) in (int, float) and 0 < value <= 60, "a number of seconds, above 0 and at most 60")
    return value


def _whole_number(most: int, value: Any) -> Any:
    _require(type(value) is int and 0 <= value <= most, f"a whole number from 0 to {most}")
    return value


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list | tuple | set | frozenset) and all(isinstance(item, str) for item in value)


def _proxies(value: Any) -> Any:
    _require(_is_list_of_texts(value), f"a list of addresses, networks and {UNIX!r}")
    Proxies(0, value)
    return tuple(value)


def _imported(path: Any) -> Any:
    _require(isinstance(path, str), "a dotted path, such as 'myapp.limits.team'")
    try:
        found = import_string(path)
    except (ImportError, ValueError, TypeError) as error:
        raise InvalidValue(f"{quote(path)} cannot be imported: {error}") from error
    _require(callable(found), f"the path of a function or class, which {quote(path)} is not")
    return found


def _function(path: Any) -> Any:
    found = _imported(path)
    _require(not iscoroutinefunction(found), f"a plain function, and {quote(path)} is async")
    return found


def _functions(value: Any) -> Any:
    _require(isinstance(value, Mapping), "a dict of names and dotted paths")
    return {parse_name(name): _function(path) for name, path in value.items()}


def _keys(value: Any) -> Any:
    keys = _functions(value)
    for name in keys:
        if ":" in name or name.lower() in (*PLAIN_PARTS, *NAMED_PARTS):
            raise InvalidValue(f"{quote(name)} reads as a built-in key part. Give the key another name.")
    return keys


def _names(value: Any) -> Any:
    _require(_is_list_of_texts(value), "a list of names from KEYS")
    return frozenset(value)


def _responders(value: Any) -> Any:
    _require(
        isinstance(value, Mapping) and all(isinstance(route, str) for route in value),
        "a dict of routes and dotted paths",
    )
    return {Route.parse(route): _imported(path) for route, path in value.items()}


_READERS: dict[str, Callable[[Any], Any]] = {
    "ENABLED": _enabled,
    "CACHE": _cache,
    "CLUSTER": _cluster,
    "LOCAL_PATH": _local_path,
    "TIMEOUT": _timeout,
    "TRUSTED_PROXY_COUNT": partial(_whole_number, MAX_PROXIES),
    "TRUSTED_PROXIES": _proxies,
    "KEYS": _keys,
    "READABLE_KEYS": _names,
    "COSTS": _functions,
    "TIER": _function,
    "PLANS": _functions,
    "FIND_ACCOUNT": _function,
    "SIGN_IN_LOG_DAYS": partial(_whole_number, 3650),
    "RESPONDERS": _responders,
}
_OPTIONAL = ("CACHE", "CLUSTER", "LOCAL_PATH", "TIER", "FIND_ACCOUNT")


def read_settings() -> tuple[Conf, list[str]]:
    """The keys that could be read, and a sentence for each that could not."""
    given = getattr(settings, "RATELIMITS", {})
    if not isinstance(given, Mapping):
        return Conf(), ["RATELIMITS must be a dict."]
    values, problems = {}, []
    for key, value in given.items():
        if key not in _READERS:
            near = get_close_matches(str(key).upper(), _READERS, 1)
            advice = f"Did you mean {near[0]}?" if near else f"The keys are: {', '.join(_READERS)}."
            problems.append(f"RATELIMITS has no key {quote(key)}. {advice}")
        elif value is not None or key not in _OPTIONAL:
            try:
                values[key.lower()] = _READERS[key](value)
            except InvalidValue as error:
                problems.append(f"RATELIMITS[{key!r}] is not valid. {error}")
    if "keys" in values or "KEYS" not in given:
        known = ["user", *values.get("keys", ())]
        for name in sorted(values.get("plans", {}).keys() - known):
            problems.append(
                f"RATELIMITS['PLANS'] is not valid. {quote(name)} must be 'user' or a name from KEYS. "
                f"Use one of: {', '.join(known)}."
            )
        for name in sorted(set(values.get("readable_keys", ())).difference(values.get("keys", ()))):
            problems.append(f"RATELIMITS['READABLE_KEYS'] is not valid. {quote(name)} must be a name from KEYS.")
    drf_count = getattr(settings, "REST_FRAMEWORK", {}).get("NUM_PROXIES")
    if "TRUSTED_PROXY_COUNT" not in given and drf_count is not None:
        try:
            values["trusted_proxy_count"] = _whole_number(MAX_PROXIES, drf_count)
        except InvalidValue as error:
            problems.append(
                f"REST_FRAMEWORK['NUM_PROXIES'], which stands in for TRUSTED_PROXY_COUNT, is not valid. {error}"
            )
    return Conf(**values), problems


@cache
def get_conf() -> Conf:
    conf, problems = read_settings()
    if problems:
        raise ImproperlyConfigured(" ".join(problems))
    return conf


def is_listed(setting: str, path: str) -> bool:
    """Whether a setting such as ``MIDDLEWARE`` lists the class at ``path``, or a subclass of it."""
    return _lists(tuple(getattr(settings, setting) or ()), path)


@cache
def _lists(entries: tuple[str, ...], path: str) -> bool:
    for entry in entries:
        try:
            bases = getattr(import_string(entry), "__mro__", ())
        except ImportError:
            continue  # Django reports this one itself.
        if entry == path or any(f"{base.__module__}.{base.__name__}" == path for base in bases):
            return True
    return False


def has_middleware() -> bool:
    return is_listed("MIDDLEWARE", "ratelimits.middleware.RateLimitMiddleware")


@receiver(setting_changed)
def _forget(setting: str, **kwargs: Any) -> None:
    if setting in ("RATELIMITS", "CACHES", "REST_FRAMEWORK"):
        get_conf.cache_clear()
