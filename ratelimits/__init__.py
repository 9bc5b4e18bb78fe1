"""Rate limits and sign-in lockout for Django."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ratelimits.api import acharge, ahold, apeek, areset, asettle, charge, hold, peek, reset, settle
    from ratelimits.callers.plans import Plan
    from ratelimits.core.decision import Decision
    from ratelimits.decorators import ratelimit
    from ratelimits.engine.usage import ausage, usage
    from ratelimits.exceptions import PolicyMissing, RateLimited
    from ratelimits.operations.grants import agrant, grant

__all__ = [
    "Decision",
    "Plan",
    "PolicyMissing",
    "RateLimited",
    "acharge",
    "agrant",
    "ahold",
    "apeek",
    "areset",
    "asettle",
    "ausage",
    "charge",
    "grant",
    "hold",
    "peek",
    "ratelimit",
    "reset",
    "settle",
    "usage",
]
_HOMES = {
    "Decision": "core.decision",
    "Plan": "callers.plans",
    "PolicyMissing": "exceptions",
    "RateLimited": "exceptions",
    "agrant": "operations.grants",
    "ausage": "engine.usage",
    "grant": "operations.grants",
    "ratelimit": "decorators",
    "usage": "engine.usage",
}


def __getattr__(name: str) -> Any:
    # Django imports this package before models can be, so the names are loaded on first use.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"ratelimits.{_HOMES.get(name, 'api')}"), name)
    return value
