"""What ``status`` and ``check --strict`` say of a Redis that may lose counts, or will not take them."""

import pytest

from tests.servers import Redis
from tests.support.outages import make_site

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """As on a managed server, our user may not run CONFIG."""
    folder = tmp_path_factory.mktemp("checks")
    with Redis(folder) as server:
        yield server, make_site(folder, server.cache | {"LOCATION": f"redis://site:hunter2@127.0.0.1:{server.port}"})


def reports(running, *rules, memory="1gb", policy="noeviction"):
    """Whether ``check --strict`` passes, what it says, and what ``status`` says."""
    server, site = running
    server.client.execute_command("ACL", "SETUSER", "site", "reset", "on", ">hunter2", "~*", "+@all", "-config", *rules)
    server.client.config_set("maxmemory", memory, "maxmemory-policy", policy)
    check, status = (site.manage("ratelimits", *words, check=False) for words in (["check", "--strict"], ["status"]))
    return check.returncode == 0, check.stdout + check.stderr, status.stdout + status.stderr


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-ttl"])
def test_eviction_is_reported(running, policy):
    passes, *texts = reports(running, policy=policy)
    assert not passes
    for text in texts:
        assert "W031" in text
        assert policy in text


@pytest.mark.parametrize(
    ("rules", "options"), [([], {}), ([], {"memory": 0, "policy": "allkeys-lru"}), (["-info"], {})], ids=str
)
def test_a_server_that_is_not_known_to_evict_passes(running, rules, options):
    passes, check, status = reports(running, *rules, **options)
    assert passes, check
    assert "Checks: all pass" in status


def test_a_rejected_password_is_reported_but_not_shown(running):
    passes, *texts = reports(running, "resetpass", ">another")
    assert not passes
    for text in texts:
        assert "W030" in text
        assert "rejects the user name or password" in text
        assert "hunter2" not in text
    # The test site is not fit to deploy, and from Django 6.1 its mailer makes this command fail.
    deploy_check = running[1].manage("check", "--deploy", check=False).stderr
    assert "security.W" in deploy_check
    assert "W030" not in deploy_check
