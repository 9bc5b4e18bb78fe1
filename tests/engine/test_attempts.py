"""Policies that count what another policy has refused."""

import json

import pytest
from asgiref.sync import async_to_sync

from ratelimits import peek
from tests.helpers import make_policy, statuses
from tests.support.clients import token, wait
from tests.support.commands import command
from tests.support.logs import line

pytestmark = pytest.mark.usefixtures("site")
ADDRESS = "127.0.0.1"
STAGES = pytest.mark.parametrize(("broad", "narrow"), [("ip", "ip"), ("ip", "user_or_ip"), ("user_or_ip", "ip")])


def remaining(policy, key=ADDRESS):
    return peek(policy, key=key).remaining


@STAGES
@pytest.mark.parametrize(("path", "protocol"), [("/plain", "wsgi"), ("/api", "wsgi"), ("/async", "asgi")])
def test_attempts_count_what_a_narrower_policy_refuses(client, async_client, broad, narrow, path, protocol):
    make_policy("global", "100/min", routes="/**", per=broad, counts="attempts")
    make_policy("plain", "100/min", routes="/**", per=narrow)
    make_policy("strict", "2/min", routes=path, per=narrow)
    get = client.get if protocol == "wsgi" else async_to_sync(async_client.get)
    assert statuses(lambda: get(path), 10) == [200] * 2 + [429] * 8
    assert (remaining("global"), remaining("plain")) == (90, 98)


@pytest.mark.parametrize("durable", ["global", "strict"])
def test_attempts_count_across_two_stores(client, count_in, redis_server, durable):
    count_in(redis_server)
    make_policy("global", "100/min", routes="/**", counts="attempts", durable=durable == "global")
    make_policy("strict", "2/min", routes="/**", durable=durable == "strict")
    assert statuses(lambda: client.get("/plain"), 10).count(429) == 8
    assert remaining("global") == 90


@pytest.mark.usefixtures("with_or_without_middleware")
def test_one_spent_budget_of_attempts_does_not_spare_another(client, alice):
    make_policy("small", "1/min", routes="/**", counts="attempts")
    make_policy("large", "10/min", routes="/**", counts="attempts")
    assert statuses(lambda: client.get("/api", **token(alice)), 4) == [200, 429, 429, 429]
    assert remaining("large", alice) == 6


def test_the_wait_allows_for_the_budget_that_the_refused_attempt_used_up(client, clock):
    make_policy("global", "2/hour", routes="/**", counts="attempts")
    make_policy("strict", "1/min", routes="/**")
    client.get("/plain")
    assert wait(client.get("/plain")) == 3600


def test_an_unchecked_token_is_not_charged_to_its_neighbours(client, alice):
    make_policy("global", "100/min", routes="/**", counts="attempts")
    make_policy("address", "1/min", routes="/**", per="ip")
    assert statuses(lambda: client.get("/api", **token(alice)), 3) == [200, 429, 429]
    assert client.get("/api", headers={"X-Api-Key": "key"}).status_code == 429
    assert (remaining("global", alice), remaining("global")) == (99, 100)


def test_a_replaced_policy_counts_no_attempt(client):
    make_policy("strict", "1/min", routes="/**")
    make_policy("global", "10/min", routes="/**", per="ip", counts="attempts", replaced_by=["strict"])
    assert statuses(lambda: client.get("/plain"), 3) == [200, 429, 429]
    assert remaining("global") == 10


@STAGES
def test_ten_refusals_bring_a_ban_live_and_in_replay(client, clock, tmp_path, broad, narrow):
    make_policy("pests", "10/min", routes="/**", per=broad, counts="failures", statuses=[429], ban="1h")
    make_policy("p", "5/min", routes="/plain", per=narrow)
    responses = [client.get("/plain") for _ in range(60)]
    assert [wait(each) for each in responses[5:]] == [60] * 10 + [3600] * 45
    assert client.get("/alias").status_code == 429
    (log := tmp_path / "access.log").write_text(line() * 60)
    [caller] = json.loads(command("replay", "--json", log))["policies"]["pests"]["callers"]
    assert (caller["refused"], caller["bans"]) == (45, 1)


def test_a_refusal_raised_in_the_view_counts_by_its_status(client):
    make_policy("pests", "10/min", routes="/**", per="ip", counts="failures", statuses=[429])
    make_policy("any-failure", "10/min", routes="/**", per="ip", counts="failures")
    make_policy("named", "1/min")
    assert statuses(lambda: client.get("/hidden"), 4) == [200, 429, 429, 429]
    assert (remaining("pests"), remaining("any-failure")) == (7, 10)
