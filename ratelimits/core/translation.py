"""Translation for code that may run while Django is starting, as the parsers do under ``@ratelimit``."""

from typing import Self

from django.apps import apps
from django.utils import translation


def gettext(message: str, /, **values: object) -> str:
    """The message with its named placeholders filled in. It is English until the apps are loaded."""
    text = translation.gettext(message) if apps.ready else message
    return text % values if values else text


class Translatable(str):
    """English, as a log needs it, that can also be shown to an operator. Mark the message with ``gettext_noop``."""

    _message: str
    _values: dict[str, object]

    def __new__(cls, message: str, /, **values: object) -> Self:
        text = super().__new__(cls, message % values if values else message)
        text._message = message
        text._values = values
        return text

    def translated(self) -> str:
        return gettext(self._message, **self._values)
