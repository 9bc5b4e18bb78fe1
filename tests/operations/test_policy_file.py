import io
import re
import sys
import tomllib

import pytest
from django.contrib.auth.models import Group
from django.core.management import CommandError
from django.db import connection
from django.test.utils import CaptureQueriesContext
from hypothesis import example, given
from hypothesis import strategies as st

from ratelimits.core.policies import FIELDS
from ratelimits.models import Change, Limit, LockoutRule, Override, Policy, Revision, Tier
from tests.helpers import make_policy, statuses
from tests.support.commands import command, export_policies, import_policies
from tests.support.urlconfs import urlconf

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("policy_site")]

FILE = """
[tiers.pro]
groups = ["paying-customers"]
priority = 2

[tiers.staff]

[policies.auth]
capped_by = "global"
limits = ["15/60s sliding"]

[policies.global]
description = "Every request \\"but\\" the probe: café\\nand more."
routes = ["/**"]
exclude = ["/health"]
replaced_by = ["v2.lookups"]
limits = ["1200/60s sliding", "5 at once"]
tiers = { pro = ["6000/60s sliding"], staff = ["unlimited"] }

[policies."v2.lookups"]
mode = "shadow"
routes = ["GET,POST /api/v2/domains/availability"]
per = ["team", "header:x-app"]
who = "api_key"
counts = "successes"
cost = "names"
count_refused = true
code = "slow_down"
message = "Slow down."
show_in_headers = false
on_outage = "refuse"
limits = ["300/min bucket burst 10", "6000/month calendar"]

[lockout]
max_failed_attempts = 3
minutes = 20
trust_devices = true
"""


def refusal(text, *options):
    before = export_policies()
    with pytest.raises(CommandError) as raised:
        import_policies(text, *options)
    assert export_policies() == before
    return str(raised.value)


def test_export_gives_back_every_field():
    import_policies(FILE)
    assert tomllib.loads(export_policies()) == tomllib.loads(FILE)


def test_export_then_import_changes_nothing():
    import_policies(FILE)
    before = Revision.load().policies, Change.objects.count(), list(Limit.objects.values())
    assert import_policies(export_policies(), "--prune") == "No changes.\n"
    assert (Revision.load().policies, Change.objects.count(), list(Limit.objects.values())) == before


def test_a_changed_policy_keeps_its_counts_and_overrides(client):
    import_policies('[policies.p]\nroutes = ["/page"]\nlimits = ["2/hour"]')
    Override.objects.create(subject="ip:203.0.113.5", action="block", policy=Policy.objects.get())
    assert statuses(lambda: client.get("/page"), 3) == [200, 200, 429]
    import_policies('[policies.p]\nroutes = ["/page"]\nlimits = ["3/hour"]', "--prune")
    assert statuses(lambda: client.get("/page"), 2) == [200, 429]
    assert Override.objects.count() == 1


def test_a_field_left_out_goes_back_to_its_default():
    import_policies(FILE)
    import_policies('[policies.auth]\nlimits = ["1/s"]\n[policies.global]\nlimits = ["9/s"]')
    policies = tomllib.loads(export_policies())["policies"]
    assert (policies["auth"], policies["global"]) == ({"limits": ["1/s"]}, {"limits": ["9/s"]})
    assert LockoutRule.current().minutes == 20


def test_every_fault_is_reported_at_once():
    message = refusal("""
        colour = "red"
        [tiers.pro]
        priority = "high"
        [policies.good]
        limits = ["5/min"]
        [policies.a]
        limits = ["0/min"]
        rutes = ["/a"]
        per = ["tem"]
        [policies.b]
        limits = ["6/min"]
        capped_by = "good"
        replaced_by = ["nothing"]
        tiers = { gold = ["1/min"] }
        [policies.api.v1]
        limits = ["5/min"]
        [lockout]
        minutes = 1441
        max_failed_attempts = true
    """)
    for part in (
        "'colour' = 'red'",
        "Tier 'pro', priority = 'high'",
        "Policy 'a', limits = '0/min'",
        "Policy 'a', rutes = ['/a']: There is no such field. Did you mean routes?",
        "Policy 'a', per = 'tem'",
        "Policy 'b', limits = '6/min': This can be at most 5",
        "Policy 'b', replaced_by = 'nothing'",
        "Policy 'b', tiers.gold",
        "If the name is 'api.v1', put it in quotes",
        "Lockout, minutes = 1441",
        "Lockout, max_failed_attempts = True",
    ):
        assert part in message


def test_a_failure_while_saving_leaves_nothing(monkeypatch):
    monkeypatch.setattr(LockoutRule, "save", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        import_policies(FILE)
    assert not Policy.objects.exists()


def test_lowering_a_cap_is_refused_for_a_policy_outside_the_file():
    import_policies(FILE)
    assert "Policy 'auth', limits = '15/60s sliding'" in refusal('[policies.global]\nlimits = ["10/min"]')


def test_names_that_differ_only_in_case():
    import_policies('[tiers.pro]\n[policies.api]\nlimits = ["1/s"]')
    text = '[tiers.Pro]\n[policies.API]\nlimits = ["1/s"]'
    assert refusal(text).count("only in case") == 2
    import_policies(text, "--prune")
    assert (Policy.objects.get().name, Tier.objects.get().name) == ("API", "Pro")


def test_prune_deletes_what_the_file_leaves_out():
    import_policies(FILE)
    import_policies('[policies.auth]\nlimits = ["1/s"]', "--prune")
    assert (Policy.objects.get().name, Tier.objects.count()) == ("auth", 0)
    assert Change.objects.filter(action="delete").count() == 4


def test_prune_refuses_what_is_still_needed():
    import_policies(FILE)
    make_policy("reports", "1/s")
    Override.objects.create(subject="ip:203.0.113.5", action="exempt", policy=Policy.objects.get(name="auth"))
    Override.objects.create(subject="ip:203.0.113.5", action="tier", tier=Tier.objects.get(name="staff"))
    message = refusal('[policies.p]\nlimits = ["1/s"]\ncapped_by = "global"\ntiers = { pro = "2/s" }', "--prune")
    assert "Policy 'reports' cannot be deleted: a view names it" in message
    assert "Policy 'auth' cannot be deleted: it has overrides (1)" in message
    assert "Tier 'staff' cannot be deleted: it has overrides (1)" in message
    assert "Tier 'pro' cannot be deleted: policy 'p' has limits for it" in message
    assert "capped_by = 'global': There is no such policy" in message


def test_an_empty_file_prunes_nothing():
    import_policies(FILE)
    assert "The file is empty" in refusal("\n", "--prune")
    import_policies("[policies]", "--prune")
    assert not Policy.objects.exists()


@pytest.mark.parametrize("damage", [{"routes": [None]}, {"per": {"a": 1}}, {"mode": "loud"}, {"cost": "gone"}])
def test_a_broken_row_stands_only_in_its_own_way(damage):
    make_policy("broken", "5/min")
    Policy.objects.update(**damage)
    import_policies('[policies.other]\nlimits = ["1/s"]')
    assert "Policy 'broken'" in refusal(export_policies())
    assert "Imported: 1 change" in import_policies('[policies.broken]\nlimits = ["5/min"]')
    assert import_policies(export_policies()) == "No changes.\n"


def test_dry_run_prints_the_difference(tmp_path):
    import_policies(FILE)
    (file := tmp_path / "p.toml").write_text(FILE.replace("15/60s", "20/60s").replace("minutes = 20", "minutes = 9"))
    before = export_policies()
    assert command("import", file, "--dry-run").splitlines() == [
        "Change policy auth",
        '    limits: ["15/60s sliding"] -> ["20/60s sliding"]',
        "Change lockout rule",
        "    minutes: 20 -> 9",
        "Dry run: 2 changes would be made.",
    ]
    assert command("export") == before


def test_a_new_policy_is_shown_by_what_is_not_the_default():
    added = import_policies('[policies.p]\nlimits = ["1/s"]\nper = []\nmessage = "\\u001b[2J\\u009b"')
    lines = [line.strip() for line in added.splitlines()[1:-1]]
    assert lines == [
        "per: []",
        'limits: ["1/s"]',
        'message: "\\u001b[2J\\x9b"',
    ]


def test_standard_input_with_a_bom_and_crlf(monkeypatch):
    import_policies(FILE)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(FILE.replace("\n", "\r\n").encode("utf-8-sig"))))
    assert command("import", "-", "--prune") == "No changes.\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read: No such file"),
        (FILE.encode("utf-16"), "Line 1 of the file is not UTF-8"),
        (b"[policies.a]\nlimits = [5/min]", r"not valid TOML.*line 2.*limits = \[5/min\]"),
        (b"#" * (10 * 2**20 + 1), "at most 10 MB"),
    ],
    ids=["missing", "utf-16", "syntax", "size"],
)
def test_a_file_that_cannot_be_read(tmp_path, content, cause):
    if content:
        (tmp_path / "p.toml").write_bytes(content)
    with pytest.raises(CommandError, match=cause):
        command("import", tmp_path / "p.toml")


@pytest.mark.slow
def test_queries_are_batched():
    def text(amount):
        return "".join(f'[policies.p{n}]\nlimits = ["{amount}/min"]\n' for n in range(300))

    import_policies(text(1))
    with CaptureQueriesContext(connection) as queries:
        assert "Imported: 300 change" in import_policies(text(2))
    assert len(queries) < 50


def test_too_many_policies(tmp_path):
    text = "".join(f"[policies.p{n}]\n" for n in range(10_001))
    assert "at most 10,000 policies" in refusal(text)
    (tmp_path / "limits.toml").write_text(text)
    with pytest.raises(CommandError, match="at most 10,000 policies"):
        command("validate", tmp_path / "limits.toml")


def test_a_renamed_group_keeps_its_tier():
    group = Group.objects.create(name="paying-customers")
    import_policies(FILE)
    group.name = "customers"
    group.save()
    assert Tier.objects.get(name="pro").groups == ["customers"]


HEADS = ["[policies.a]", "[[policies]]", "[policies.a.tiers]", "[tiers.t]", "[lockout]", "[policies]", "[x]", ""]
KEYS = [*FIELDS, "groups", "priority", "minutes", "trust_devices", "policies", "tiers", "lockout"]
TOML = ['"a"', '["5/min"]', "[[1]]", "{ t = 1 }", "{}", "[]", "nan", "true", "9" * 30, "2027-01-01", '"\\u0000"']
LINES = st.sampled_from(HEADS) | st.tuples(st.sampled_from(KEYS), st.sampled_from(TOML)).map(" = ".join)


@given(st.text() | st.lists(LINES, max_size=5).map("\n".join))
@example("a = " + "[" * 5000)
@example("a = " + "9" * 5000)
@example("[lockout]\nminutes = 0x" + "f" * 5000)
@example("a" + ".a" * 200_000 + " = 1")
@example('[policies."\ud800"]\nlimits = ["5/min"]')
def test_text_gives_a_difference_or_our_error(text):
    try:
        assert not re.search(r": (.*) -> \1$", import_policies(text, "--dry-run"), re.MULTILINE)
    except CommandError as error:
        assert str(error).replace("\n", "").isprintable()


@pytest.mark.slow
@given(st.dictionaries(st.sampled_from("abcde"), st.lists(st.sampled_from("abcde"), max_size=2)))
def test_exactly_the_links_in_a_circle_are_faults(settings, links):
    settings.ROOT_URLCONF = urlconf()  # An import looks at every URL, and the admin has many.
    links = {name: [] for name in "abcde"} | links

    def reached(name):
        found = {name}
        for _ in links:
            found |= {other for each in found for other in links[each]}
        return found

    text = "".join(f"[policies.{name}]\nlimits = '1/s'\nreplaced_by = {links[name]}\n" for name in links)
    try:
        import_policies(text, "--dry-run")
        faults = []
    except CommandError as error:
        faults = str(error).splitlines()[1:]
    expected = {(name, other) for name in links for other in links[name] if name in reached(other)}
    assert {tuple(re.findall(r"'(\w)'", fault)) for fault in faults} == expected
