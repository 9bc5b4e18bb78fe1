"""Filters that keep any text as text in the public page's Markdown."""

import re
from html import escape

from django import template

from ratelimits.operations.history import printable

register = template.Library()


def _one_line(value: str) -> str:
    return printable(" ".join(value.split()))


def _fence(value: str, least: int) -> str:
    """More backticks than any run of them in the text."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", value))])


@register.filter
def text(value: str) -> str:
    line = escape(_one_line(value), quote=False)
    line = re.sub(r"[\\`*\[\]{}|~]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]", r"\\\g<0>", line)
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", line)  # It would start a numbered list.


@register.filter
def code(value: str) -> str:
    fence = _fence(value, 1)
    space = " " if "`" in value else ""
    return f"{fence}{space}{_one_line(value)}{space}{fence}"


@register.filter
def code_block(value: str) -> str:
    fence = _fence(value, 3)
    return "\n".join([fence, *map(printable, value.splitlines()), fence])
