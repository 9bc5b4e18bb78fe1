"""Times as operators read them."""

from datetime import datetime

from django.utils import timezone
from django.utils.formats import date_format


def time_with_zone(moment: datetime | None, pattern: str = "DATETIME_FORMAT") -> str:
    """In the current time zone, which it names. ``pattern`` is as for Django's ``date`` filter."""
    if moment is None:
        return "-"
    if timezone.is_naive(moment):  # With `USE_TZ = False`, the database keeps the site's local time.
        moment = timezone.make_aware(moment, timezone.get_default_timezone())
    moment = timezone.localtime(moment)
    return f"{date_format(moment, pattern)} {moment.tzname()}"
