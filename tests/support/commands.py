"""``manage.py ratelimits``, in this process."""

from io import BytesIO, StringIO, TextIOWrapper
from unittest.mock import patch

from django.core.management import call_command


def command(*arguments):
    call_command("ratelimits", *map(str, arguments), stdout=(out := StringIO()))
    return out.getvalue()


def run(*arguments):
    """The command's output, with each run of spaces as one."""
    return "\n".join(" ".join(line.split()) for line in command(*arguments).splitlines())


def import_policies(text, *options):
    with patch("sys.stdin", TextIOWrapper(BytesIO(text.encode(errors="surrogatepass")))):
        return command("import", "-", *options)


def export_policies():
    return command("export")
