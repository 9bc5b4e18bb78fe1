"""The policy file in git: commits, their reverts, and edits that the admin makes meanwhile."""

import re
import shlex
import subprocess
import tomllib
from datetime import timedelta
from unittest.mock import patch

import pytest
from django.core.management import CommandError
from django.utils import timezone

from ratelimits import charge
from ratelimits.models import Change, Override, Policy, Tier, UsageRecord
from tests.sites import Site
from tests.support.commands import command, import_policies
from tests.support.manual import block

pytestmark = pytest.mark.django_db


def quota(name, more=""):
    return f'[policies.{name}]\nper = ["user"]\nlimits = ["100/month calendar"]\n{more}\n'


def used(name):
    return 100 - charge(name, key=7, cost=0).remaining


def names():
    return list(Policy.objects.values_list("name", flat=True))


@pytest.fixture(autouse=True)
def tokens():
    import_policies(quota("tokens"), "--prune")
    charge("tokens", key=7, cost=30)


RENAMED = quota("words", 'renamed_from = "tokens"')


@pytest.mark.parametrize(
    "commits",
    [
        ["[policies]"],
        [quota("words")],
        [RENAMED],
        [RENAMED, quota("units", 'renamed_from = "words"')],
        [RENAMED, "[policies]"],
        [RENAMED, "[policies]", RENAMED],
    ],
)
def test_reverting_brings_the_counts_back(commits):
    for text in (*commits, quota("tokens")):
        import_policies(text, "--prune")
    assert names() == ["tokens"]
    assert used("tokens") == 30
    charge("tokens", key=7, cost=1)
    assert [record.used for record in UsageRecord.objects.for_key("tokens", 7)] == [31]


def test_a_rename_keeps_counts_overrides_and_references_and_is_reverted_without_prune():
    import_policies(quota("narrow", 'capped_by = "tokens"'))
    Override.objects.create(subject="203.0.113.5", action="block", policy=Policy.objects.get(name="tokens"))
    assert 'name: "tokens" -> "words"' in import_policies(RENAMED)
    assert used("words") == 30
    assert Override.objects.get().policy == Policy.objects.get(name="narrow").capped_by
    assert import_policies(RENAMED) == "No changes.\n"
    import_policies(quota("tokens"))
    assert names() == ["narrow", "tokens"]
    assert used("tokens") == 30


@pytest.mark.parametrize("steps", [[RENAMED + quota("tokens")], [RENAMED, RENAMED + quota("tokens")]])
def test_a_new_policy_may_take_the_old_name(steps):
    for text in steps:
        import_policies(text)
    assert (used("words"), used("tokens")) == (30, 0)


def test_renamed_from_no_policy_does_nothing():
    import_policies(quota("words", 'renamed_from = "nothing"'))
    assert (used("words"), used("tokens")) == (0, 30)


@pytest.mark.parametrize("text", [quota("a", "renamed_from = 3"), RENAMED + quota("a", 'renamed_from = "tokens"')])
def test_a_wrong_renamed_from_is_named(text):
    with pytest.raises(CommandError, match="'a', renamed_from"):
        import_policies(text)


def test_a_policy_deleted_in_the_admin_comes_back_with_its_counts(admin_client):
    admin_client.post(f"/admin/ratelimits/policy/{Policy.objects.get().pk}/delete/", {"post": "yes"})
    assert names() == []
    import_policies(quota("tokens"))
    assert used("tokens") == 30


def test_expired_overrides_do_not_block_pruning():
    ended = {"subject": "203.0.113.5", "expires_at": timezone.now() - timedelta(seconds=1)}
    Override.objects.create(action="block", policy=Policy.objects.get(), **ended)
    Override.objects.create(action="tier", tier=Tier.objects.create(name="pro"), **ended)
    import_policies("[policies]", "--prune")
    assert (names(), Tier.objects.count(), Override.objects.count()) == ([], 0, 0)


@pytest.mark.parametrize(
    ("old", "new", "restarts"),
    [
        ("100/month", "100/week", True),
        ('"user"', '"ip"', True),
        ("month calendar", "30d bucket", True),
        ("100/month", "200/month", False),
        ('["100', '["5/min", "100', False),
    ],
)
def test_a_change_that_restarts_counts_is_named_and_can_be_reverted(old, new, restarts, capsys):
    import_policies(quota("tokens").replace(old, new))
    assert ("Policy tokens restarts its counts" in capsys.readouterr().err) is restarts
    import_policies(quota("tokens"))
    assert "from zero" not in capsys.readouterr().err
    assert used("tokens") == 30


def test_a_rename_without_renamed_from_is_named(capsys):
    import_policies(quota("words"), "--prune")
    assert "give that one renamed_from" in capsys.readouterr().err


def test_check_fails_on_drift_and_changes_nothing():
    assert import_policies(quota("tokens"), "--check") == "No changes.\n"
    with pytest.raises(CommandError, match="differs"):
        import_policies(RENAMED, "--check")
    assert names() == ["tokens"]


def preview(client, text):
    return client.post("/admin/ratelimits/policy/import/", {"text": text}).text


def test_an_overwritten_edit_is_named_once_with_who_and_when(admin_client, capsys, settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    admin_client.post(f"/admin/ratelimits/policy/{Policy.objects.get().pk}/delete/", {"post": "yes"})
    when = timezone.localtime(Change.objects.first().made_at)
    pattern = rf"tokens \(limits, per\) that admin .*{when:%Y-%m-%d %H:%M} JST"
    assert re.search(pattern, preview(admin_client, quota("tokens")))
    import_policies(quota("tokens"))
    assert re.search(pattern, capsys.readouterr().err)
    import_policies(quota("tokens").replace("100", "200"))
    assert "overwrites" not in capsys.readouterr().err


def test_an_edit_that_the_file_has_taken_over_is_not_named(admin_client, capsys):
    chosen = {"action": "shadow", "_selected_action": Policy.objects.get().pk}
    admin_client.post("/admin/ratelimits/policy/", chosen)
    import_policies(quota("tokens"), "--dry-run")
    assert "policy tokens (mode) that admin made" in capsys.readouterr().err
    import_policies(quota("tokens", 'mode = "shadow"\ndescription = "New"'))
    assert "overwrites" not in capsys.readouterr().err


def test_a_policy_that_stays_in_force_is_named(admin_client, capsys):
    assert "already as the file says" in preview(admin_client, quota("tokens"))
    import_policies(quota("extra"))
    page = preview(admin_client, quota("tokens"))
    assert "already as the file says" not in page
    import_policies(quota("tokens"), "--dry-run")
    for output in page, capsys.readouterr().err:
        assert "in force: extra" in output


@pytest.mark.quick
@pytest.mark.live
def test_validate_needs_no_database_and_no_store(tmp_path):
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "missing" / "db.sqlite3")}
    cache = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": f"unix://{tmp_path}/missing.sock"}
    site = Site(tmp_path, DATABASES={"default": database}, CACHES={"default": cache})
    file = tmp_path / "limits.toml"
    file.write_text(RENAMED + 'tiers = { pro = ["unlimited"] }\n[tiers.pro]\ngroups = ["a"]\n[lockout]\nminutes = 5')
    result = site.manage("ratelimits", "validate", str(file))
    assert (result.stdout, result.stderr) == ("The file is valid.\n", "")
    file.write_text(quota("a", 'capped_by = "b"') + "[tiers.pro]\npriority = true\n[lockout]\nminutes = -1")
    result = site.manage("ratelimits", "validate", str(file), check=False)
    assert result.returncode == 1
    assert "The file has 3 errors" in result.stderr


@pytest.mark.parametrize("text", ["", "\ufeff\r\n", "# Nothing yet.\n"])
def test_validate_rejects_an_empty_file(tmp_path, text):
    file = tmp_path / "limits.toml"
    file.write_text(text, encoding="utf-8")
    with pytest.raises(CommandError, match="The file is empty"):
        command("validate", file)
    file.write_text(text + "[policies]", encoding="utf-8")
    command("validate", file)


@pytest.mark.live
def test_the_manuals_pipeline(tmp_path):
    site = Site(tmp_path / "site")
    file = tmp_path / "limits.toml"

    def git(*arguments):
        author = ["-c", "user.name=Ann", "-c", "user.email=ann@example.com"]
        subprocess.run(["git", *author, *arguments], cwd=tmp_path, check=True, capture_output=True)

    def run(holding):
        for line in block("docs/policies.md", "sh", holding).replace(file.name, str(file)).splitlines():
            match shlex.split(line, comments=True):
                case ["git", *arguments]:
                    git(*arguments)
                case ["python", "manage.py", *arguments]:
                    site.manage(*arguments)

    def deploy(text):
        file.write_text(text)
        git("add", file.name)
        git("commit", "-m", "Change the limits")
        run("ratelimits validate")

    code = "from ratelimits import charge\nassert charge('tokens', key=7, cost=30).remaining == %d"
    git("init")
    deploy(quota("tokens"))
    site.python(code % 70)
    deploy(quota("words"))
    run("git revert")
    site.python(code % 40)


def test_an_import_reads_its_file_once():
    with patch("tomllib.loads", wraps=tomllib.loads) as loads:
        assert "Imported: 1 change." in import_policies(RENAMED)
    assert loads.call_count == 1
