"""A policy file in the making."""

import re
from textwrap import fill
from typing import Any

import tomli_w

from ratelimits.core.policies import parse_policy

_SHORT_LIST = re.compile(r"\[\n +(.*),\n(?: +(.*),\n)?\]")  # tomli-w gives each item a line.


def comment(text: str, bullet: str = "") -> str:
    plain = "".join(char if char.isprintable() else " " for char in text)
    first = f"# {bullet}"
    rest = f"# {' ' * len(bullet)}"
    return fill(plain, 110, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False) + "\n"


class Draft:
    def __init__(self) -> None:
        self.tables: list[str] = []
        self.steps: list[str] = []  # What the site must still do.
        self.left: list[str] = []  # What could not be carried over.
        self.taken: set[str] = set()  # The names that are not to be given, in lower case.

    def claim(self, wish: str) -> str:
        """A valid name that is not taken, as near to the wish as can be."""
        name = base = re.sub(r"[^\w.:-]+", "-", wish, flags=re.ASCII).lstrip(".:-")[:100] or "policy"
        number = 1
        while name.lower() in self.taken:
            number += 1
            name = f"{base[:90]}-{number}"
        self.taken.add(name.lower())
        return name

    def add(self, name: str, why: str, **fields: Any) -> bool:
        """Write a policy, unless `import` would refuse it."""
        fields = {key: value for key, value in fields.items() if value not in ("", [])}
        if faults := parse_policy(name, fields)[1]:
            self.left.append(str(faults[0]))
            return False
        table = tomli_w.dumps({"policies": {name: fields}})
        self.tables.append(
            comment(why) + _SHORT_LIST.sub(lambda found: f"[{', '.join(filter(None, found.groups()))}]", table)
        )
        return True

    def __str__(self) -> str:
        lists = [
            comment(title) + "".join(comment(item, "- ") for item in dict.fromkeys(items))
            for title, items in (("To do:", self.steps), ("Not carried over:", self.left))
            if items
        ]
        return "\n".join([*lists, *self.tables])
