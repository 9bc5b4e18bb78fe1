"""One document, as a list of blocks in Markdown or in HTML. Whatever it is given stays text in both."""

import re
from collections.abc import Sequence

from django.utils.html import format_html, format_html_join

from ratelimits.operations.history import printable


class Code(str):
    """Text to set in a fixed-width font."""


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


class Markdown(list[str]):
    def _inline(self, text: str) -> str:
        line = printable(" ".join(text.split()))
        if isinstance(text, Code):
            fence, space = _fence(line, 1), " " * ("`" in line)
            return f"{fence}{space}{line}{space}{fence}"
        line = line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        line = re.sub(r"[\\`*\[\]{}|~]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]", r"\\\g<0>", line)
        return re.sub(r"^(\d+)([.)] )", r"\1\\\2", line)

    def heading(self, level: int, text: str) -> None:
        self.append(f"{'#' * level} {self._inline(text)}")

    def paragraph(self, text: str) -> None:
        self.append(self._inline(text))

    def items(self, texts: Sequence[str]) -> None:
        self.append("\n".join(f"- {self._inline(text)}" for text in texts))

    def listing(self, text: str) -> None:
        fence = _fence(text, 3)
        self.append("\n".join([fence, *map(printable, text.splitlines()), fence]))


class Html(list[str]):
    def heading(self, level: int, text: str) -> None:
        self.append(format_html("<h{0}>{1}</h{0}>", level, text))

    def paragraph(self, text: str) -> None:
        self.append(format_html("<p>{}</p>", text))

    def items(self, texts: Sequence[str]) -> None:
        rows = ([format_html("<code>{}</code>", text) if isinstance(text, Code) else text] for text in texts)
        self.append(format_html("<ul>\n{}\n</ul>", format_html_join("\n", "<li>{}</li>", rows)))

    def listing(self, text: str) -> None:
        self.append(format_html("<pre>{}</pre>", text))
