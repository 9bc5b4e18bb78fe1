"""Under a catalogue that puts every message in brackets, what is left outside them is data."""

import re
import shutil
import subprocess
import sys
from html import unescape
from pathlib import Path

import django
import pytest
from django.contrib.auth import authenticate
from django.contrib.auth.models import Group
from django.core.management import CommandError
from django.utils.html import strip_tags

import ratelimits
from ratelimits.models import Override, Policy
from tests.servers import program
from tests.support.clients import url
from tests.support.commands import command, import_policies
from tests.support.lockout import LOCKOUT, MODEL

POLICIES = """
tiers.pro.groups = ["pro"]
policies.api = { routes = ["/api/**"], limits = ["1/hour", "2 at once"], tiers = { pro = "unlimited" } }
policies.search = { routes = ["/search"], limits = ["1/5min"], per = ["ip"] }
policies.export = { limits = ["9/week"], mode = "off" }
policies.contact = { routes = ["/**"], limits = ["6/day bucket burst 2"], mode = "shadow" }
"""
FAULTS = """
x = 1
lockout = { x = 1, minutes = "x", trust_devices = 1 }
tiers.x = { priority = "x", groups = [""] }
policies.y = 1
policies.api = { limits = ["9/day", "9/d"], capped_by = "search", replaced_by = ["api", "x"], cost = "x", mod = 1 }
policies.search = { limits = ["1/day"], tiers = { y = ["1/day"] }, per = ["x", "x:y"], who = "x", code = "x y" }
policies.x = { limits = ["x", "0/s", "1/x", "1/s burst 2"], routes = ["x", "X /", "/*"], exclude = 1, message = 1 }
"""
# Two plain words in a row: no name, route or key of the policy file is written so.
WORDS = re.compile(r"(?<![\w/:.-])[A-Za-z]{2,} [A-Za-z]{2,}(?![\w/:-])")
# A rate as the file writes it, and DRF's app.
DATA = {"at once", "bucket burst", "Auth Token"}


def in_brackets(line):
    """What fills a placeholder stays outside the brackets, since it needs a translation of its own."""
    message = re.sub(r"%(\(\w+\))?[.\d]*[sdrf]", r"⟧\g<0>⟦", line[2])
    return f'{line[1]} "⟦{message}⟧"'


@pytest.fixture
def brackets(tmp_path, settings, monkeypatch):
    program("msgfmt")
    copy = shutil.copytree(Path(ratelimits.__file__).parent, tmp_path / "copy")
    (copy / "locale").mkdir()
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)
    make = [sys.executable, "-P", "-m", "django", "makemessages", "-l", "xx"]  # Without -P, our http/ hides Python's.
    made = subprocess.run(make, cwd=copy, capture_output=True)
    assert (made.returncode, made.stdout.strip(), made.stderr) == (0, b"processing locale xx", b"")
    po = copy / "locale/xx/LC_MESSAGES/django.po"
    djangos = Path(django.__file__).parent.glob("**/locale/en/LC_MESSAGES/django.po")
    merged = subprocess.check_output(["msgcat", "--use-first", po, *djangos])
    text = subprocess.check_output(["msgen", "--no-wrap", "-"], input=merged).decode()
    text = text.replace("nplurals=INTEGER; plural=EXPRESSION", "nplurals=2; plural=n != 1")
    po.write_text(re.sub(r'(?m)^(msgstr\S*) "(.+)"$', in_brackets, text), "utf-8")
    subprocess.run(["msgfmt", "--use-fuzzy", "-o", po.with_suffix(".mo"), po], check=True)
    settings.LOCALE_PATHS, settings.LANGUAGE_CODE = [copy / "locale"], "xx"


def untranslated(text):
    assert "⟦" in text
    count = 1
    while count:
        text, count = re.subn(r"⟦[^⟦⟧]*⟧", "|", text)
    return set(WORDS.findall(text)) - DATA


def seen(response):
    html = re.sub(r"(?s)<(style|script|textarea|pre)\b.*?</\1>", "", response.text)
    labels = re.findall(r'(?:aria-label|title)="([^"]*)"', html)
    return unescape("|".join([strip_tags(html.replace("<", "\n<")), *labels]))


def failure(run, *arguments):
    with pytest.raises(CommandError) as raised:
        run(*arguments)
    return str(raised.value)


def test_every_sentence_can_be_translated(brackets, console_site, settings, admin_client, client, alice, bob):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, MODEL]
    alice.groups.add(Group.objects.create(name="pro"))
    texts = [import_policies(POLICIES, "--dry-run"), import_policies(POLICIES), failure(import_policies, FAULTS)]
    texts += [command("activity"), command("override", "user:bob", "--rate", "5/min", "--until", "2h")]
    texts += [failure(import_policies, text, "--prune") for text in ("", "x" + ".x" * 100)]
    texts += [failure(command, "override", subject, "--block") for subject in ("ip:x", "user:x", "x:y", ":")]
    authenticate(username="alice", password="wrong")
    client.get("/search")
    pages = [client.get("/search", headers={"Accept": "text/html"}), client.get("/limits")]
    for line in ("usage alice", "usage bob", "usage 127.0.0.1", "explain GET /api/items alice", "activity", "status"):
        texts.append(command(*line.split()))
    for line in ("check", "reset 127.0.0.1 --policy contact", "unlock alice", "unlock bob", "prune"):
        texts.append(command(*line.split()))

    query = {"q": "127.0.0.1", "path": "/search", "caller": "alice"}
    pages += [admin_client.get(url(name), query) for name in ("activity", "usage", "explain", "coverage", "status")]
    for model in ("policy", "tier", "override", "signincounter"):
        pages.append(admin_client.get(url(f"{model}_changelist")))
    limit = {"limits-TOTAL_FORMS": 1, "limits-INITIAL_FORMS": 0, "limits-0-amount": 0, "limits-0-window": "rolling"}
    refused = [
        admin_client.post(url("policy_add"), {"name": "API", "routes": "x", "code": "x y", **limit}),
        admin_client.post(url("tier_add"), {"name": "x y", "priority": 10**7}),
        admin_client.post(url("override_add"), {"subject": "ip:x", "action": "tier", "rate": "x"}),
        admin_client.post(url("policy_import"), {"text": FAULTS}),
    ]
    assert all("errorlist" in page.text for page in refused)
    pages += [*refused, admin_client.post(url("policy_import"), {"text": POLICIES.replace("1/hour", "2/hour")})]
    for model, row in (("policy", Policy.objects.first()), ("override", Override.objects.get())):
        pages += [admin_client.get(f"{url(f'{model}_changelist')}{row.pk}/{page}/") for page in ("change", "history")]
    assert {words for text in (*texts, *map(seen, pages)) for words in untranslated(text)} == set()


def test_a_parser_gives_its_error_before_django_is_set_up():
    code = "from ratelimits.core.rates import parse_rates; parse_rates('5/min'); parse_rates('5/fortnight')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "InvalidValue: 'fortnight' is not a unit of time." in done.stderr
