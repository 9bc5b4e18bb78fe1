"""The console's URLs."""


class ConsoleMixin:
    """For the ModelAdmin of policies."""
