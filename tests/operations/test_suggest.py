"""``ratelimits replay --suggest``."""

import json
import tomllib

import pytest
from django.core.management import CommandError

from tests.helpers import make_policy
from tests.support.commands import command, import_policies
from tests.support.logs import ANN, BOB, line

pytestmark = pytest.mark.usefixtures("site")


def calls(address, per_minute, minutes=3, **request):
    return [line(n * 60 // per_minute, address, **request) for n in range(per_minute * minutes)]


def visitors(per_minute, count=50, minutes=3, **request):
    return [each for n in range(count) for each in calls(f"198.51.100.{n}", per_minute, minutes, **request)]


@pytest.fixture
def suggest(tmp_path):
    def suggest(lines):
        """The file, and by policy its routes, its limits and whom it refuses once imported."""
        (path := tmp_path / "access.log").write_text("".join(lines))
        import_policies(text := command("replay", path, "--suggest"))
        replayed, found = json.loads(command("replay", path, "--json"))["policies"], {}
        for name, policy in tomllib.loads(text)["policies"].items():
            assert policy["mode"] == "shadow"
            found[name] = [
                *policy["routes"],
                *policy["limits"],
                *(each["caller"] for each in replayed[name]["callers"]),
            ]
        return " ".join(text.replace("\n# ", " ").split()), found

    return suggest


def test_the_scraper_alone_is_refused(suggest):
    text, policies = suggest(visitors(6) + calls(ANN, 1200))
    assert policies == {"site-wide": ["/**", "60/min", ANN]}
    assert f"50 of 51 callers peaked at 6 or fewer (median: 6). Refused: 1. {ANN} reached 1200." in text


def test_several_scrapers_do_not_pass_for_ordinary(suggest):
    scrapers = [each for n in range(5) for each in calls(f"192.0.2.{n}", 300 + n, 1)]
    assert len(suggest(visitors(6) + scrapers)[1]["site-wide"][2:]) == 5


def test_a_gradual_spread_of_callers_has_no_outlier(suggest):
    tail = [each for n, rate in enumerate([20, 50, 120, 250]) for each in calls(f"192.0.2.{n}", rate, 1)]
    assert suggest(visitors(6) + tail)[1] == {"site-wide": ["/**", "1000/min"]}


def test_a_slow_scraper_meets_an_hourly_limit(suggest):
    assert suggest(visitors(6) + calls(ANN, 15, 120))[1] == {"site-wide": ["/**", "60/min", "600/hour", ANN]}


def test_endpoints_get_tighter_limits_where_they_need_them(suggest):
    lines = visitors(40, minutes=1) + visitors(1, path="/admin/login/", method="POST") + visitors(2, path="/api")
    lines += visitors(2, path="/things.json") + calls(ANN, 100, path="/things/")
    lines += visitors(1, path="/other/12/vote", method="POST") + calls(BOB, 50, path="/other/3456/vote", method="POST")
    assert suggest(lines)[1] == {
        "site-wide": ["/**", "300/min"],
        "get-things": ["GET view:thing-list", "30/min", ANN],
        "post-admin-login": ["POST view:admin:login", "10/min"],
        "post-other-id-vote": ["POST /other/{id}/vote", "10/min", BOB],
    }


def test_an_enforced_policy_is_not_replaced_by_a_shadow_one(suggest):
    make_policy("site-wide", "5000/min", routes=["/**"])
    assert [*suggest(visitors(6))[1]] == ["site-wide-2"]


def test_a_logs_text_cannot_write_the_file(suggest):
    path = "/x%0A[policies.evil]%1B%22"
    text, policies = suggest(
        [*visitors(1, path=path, method="POST"), *calls(ANN, 40, path=path, method="POST"), "\x1b\n"]
    )
    assert [*policies] == ["site-wide"]
    assert text.isprintable()


@pytest.mark.parametrize("lines", [visitors(1, minutes=1), visitors(60, count=3)], ids=["requests", "callers"])
def test_too_little_traffic_is_said(suggest, lines):
    with pytest.raises(CommandError, match="too little traffic"):
        suggest(lines)


@pytest.mark.slow
def test_outliers_are_found_among_more_callers_than_are_kept_by_name(suggest):
    passing = [line(n, "11." + ".".join(map(str, n.to_bytes(3)))) for n in range(21_000)]
    text, policies = suggest(calls(ANN, 100, 1) + passing)
    assert policies["site-wide"] == ["/**", "60/min", "600/hour", ANN]
    assert "21000 of 21001 callers" in text
