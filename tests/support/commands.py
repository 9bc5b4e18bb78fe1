from io import StringIO

from django.core.management import call_command
from django.urls import reverse

PAGES = ("activity", "usage", "explain", "coverage", "docs", "status")


def run(*arguments):
    """The command's output, with each run of spaces as one."""
    out = StringIO()
    call_command("ratelimits", *arguments, stdout=out)
    return "\n".join(" ".join(line.split()) for line in out.getvalue().splitlines())


def url(name):
    return reverse(f"admin:ratelimits_{name}")
