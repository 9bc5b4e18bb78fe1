"""The error that every parser raises."""


class InvalidValue(ValueError):
    """Text that cannot be read. The message names the cause and is fit to show to an operator."""


def quote(value: object) -> str:
    """Show a value in a message: escaped, and short whatever its size."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # Python will not write out an endless number or nesting.
        return "..."
    return text if len(text) <= 80 else f"{text[:77]}..."
