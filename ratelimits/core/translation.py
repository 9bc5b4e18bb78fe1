"""Translation for code that may run while Django is starting, as the parsers do under ``@ratelimit``."""

from django.apps import apps
from django.utils import translation


def gettext(message: str, /, **values: object) -> str:
    """The message with its named placeholders filled in. It is English until the apps are loaded."""
    text = translation.gettext(message) if apps.ready else message
    return text % values if values else text
