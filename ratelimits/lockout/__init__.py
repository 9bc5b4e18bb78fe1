"""Sign-in lockout. The database keeps the counts, and the store keeps parallel attempts within the rule."""

from ratelimits.lockout.attempts import AccountLocked
from ratelimits.lockout.backend import LockoutBackend
from ratelimits.lockout.recent import RecentFailures
from ratelimits.lockout.service import (
    LockStatus,
    aguard,
    alock_status,
    arecent_failures,
    aunlock,
    guard,
    is_on,
    lock_status,
    recent_failures,
    unlock,
)

__all__ = [
    "AccountLocked",
    "LockStatus",
    "LockoutBackend",
    "RecentFailures",
    "aguard",
    "alock_status",
    "arecent_failures",
    "aunlock",
    "guard",
    "is_on",
    "lock_status",
    "recent_failures",
    "unlock",
]
