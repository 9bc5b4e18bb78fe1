"""The code blocks of a page of the docs."""

import re
from typing import NamedTuple

from tests.sites import ROOT


class Block(NamedTuple):
    heading: str
    language: str
    code: str

    @property
    def file(self):
        """The path in the comment on the first line."""
        return re.match(r"# ([\w/.]+)", self.code)[1]


def read_blocks(page):
    heading, blocks = "", []
    text = (ROOT / page).read_text(encoding="utf-8")
    for found in re.finditer(r"^## ([^\n]+)|^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if found[1]:
            heading = found[1]
        else:
            blocks.append(Block(heading, found[2], found[3]))
    return blocks


def blocks(page, language):
    found = [each.code for each in read_blocks(page) if each.language == language]
    assert found, f"{page} has no {language} example."
    return found


def block(page, language, holding):
    [found] = [each for each in blocks(page, language) if holding in each]
    return found
