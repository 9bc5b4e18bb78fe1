"""Logging that a flood of requests cannot flood."""

import logging
import time
from collections.abc import Hashable

logger = logging.getLogger("ratelimits")
_quotas: list["Quota"] = []


class Quota:
    """Lets each subject through once a minute, and at most ``most`` subjects in that minute."""

    def __init__(self, most: int) -> None:
        self._most = most
        _quotas.append(self)
        self.clear()

    def clear(self) -> None:
        self._minute = 0.0
        self._seen: set[Hashable] = set()

    def admits(self, subject: Hashable) -> bool:
        if not 0 <= time.monotonic() - self._minute < 60:
            self._minute, self._seen = time.monotonic(), set()
        if subject in self._seen or len(self._seen) >= self._most:
            return False
        self._seen.add(subject)
        return True


def clear_quotas() -> None:
    for quota in _quotas:
        quota.clear()


errors = Quota(100)


def report(message: str, *args: Hashable, exc_info: bool = False) -> None:
    """Log an error that each request may meet again."""
    if errors.admits((message, args)):
        logger.error(message, *args, exc_info=exc_info)
