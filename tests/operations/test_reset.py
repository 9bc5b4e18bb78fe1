"""A look-up shows, and a reset clears, one caller's budgets and nobody else's."""

import re
from contextlib import suppress

import pytest
from django.core.management import CommandError
from django.test import Client

from ratelimits import RateLimited, charge, peek
from ratelimits.models import Change
from tests.helpers import make_policy
from tests.support.clients import url
from tests.support.commands import run

pytestmark = pytest.mark.usefixtures("console_site")
MAPS, CHAT = "/plugins/maps/logs/1", "/plugins/chat/logs/1"


@pytest.fixture
def signed_in(django_user_model):
    """Makes clients of the team acme, all at 127.0.0.1."""

    def make(name):
        client = Client()
        client.user = django_user_model.objects.create_user(name, last_name="acme")
        client.force_login(client.user)
        return client

    return make


@pytest.fixture
def ann(signed_in):
    return signed_in("ann")


@pytest.fixture
def bob(signed_in):
    return signed_in("bob")


@pytest.fixture(params=["local", "redis_server", "memcached"])
def any_store(request, count_in):
    if request.param != "local":
        count_in(request.getfixturevalue(request.param))


def at(address):
    return Client(REMOTE_ADDR=address)


def refuse(client, path=MAPS):
    """Spend a budget of 1, and return the id of the refusal."""
    client.get(path)
    return client.get(path, headers={"Accept": "application/json"}).json()["requestId"]


def answers(*clients, path=MAPS):
    return [client.get(path).status_code for client in clients]


def rows(admin_client, subject):
    """What each row's Reset button sends, by its label."""
    page = admin_client.get(url("usage"), {"q": subject}).text
    buttons = re.findall(r'name="(\w+)" value="([^"]+)" aria-label="Reset ([^"]+)"', page)
    return {label: {"q": subject, name: value} for name, value, label in buttons}


def history():
    return "\n".join(Change.objects.filter(values__contains="reset").values_list("values", flat=True))


@pytest.mark.usefixtures("any_store")
@pytest.mark.parametrize("part", ["url:plugin", "team", "route", "ip", "header:host", "query:absent"])
@pytest.mark.parametrize("options", [[], ["--policy", "logs"]])
def test_a_request_id_frees_its_user_alone(ann, bob, part, options):
    make_policy("logs", "1/hour", per=[part, "user_or_ip"], routes=["/plugins/**"])
    request_id, _ = refuse(ann), refuse(bob)
    assert "bob" not in run("usage", request_id)
    assert "Reset 1 budget of" in run("reset", request_id, *options)
    assert answers(ann, bob) == [200, 429]
    assert re.findall(r"user:pk=(\d+)", history()) == [str(ann.user.pk)]


@pytest.mark.usefixtures("any_store")
def test_a_reset_clears_each_of_the_budgets_that_the_look_up_shows(ann):
    make_policy("logs", "1/hour", per=["url:plugin", "user_or_ip"], routes=["/plugins/**"])
    refuse(ann), refuse(ann, CHAT)
    assert run("usage", "ann").count("0 of 1") == 2
    assert "Reset 2 budgets of user:ann" in run("reset", "ann")
    assert answers(ann) + answers(ann, path=CHAT) == [200, 200]
    assert len(history().splitlines()) == 2


@pytest.mark.parametrize("per", [["url:plugin", "user_or_ip"], ["ip", "query:email"], ["ip", "route"]])
def test_an_anonymous_request_id_frees_its_address_alone(per):
    make_policy("logs", "1/hour", per=per, routes=["/plugins/**"])
    path, callers = f"{MAPS}?email=ada@example.com", [at("10.0.0.1"), at("10.0.0.2"), at("")]
    first, _, unknown = (refuse(each, path) for each in callers)
    assert "10.0.0.2" not in run("usage", first)
    run("reset", first)
    assert answers(*callers, path=path) == [200, 429, 429]
    run("reset", unknown)
    assert answers(*callers, path=path) == [429, 429, 200]


@pytest.mark.parametrize("per", [["team"], ["url:plugin"], []])
def test_a_shared_budgets_request_id_names_who_was_refused(ann, bob, per):
    make_policy("shared", "1/hour", per=per, who="signed_in", routes=["/plugins/**"])
    make_policy("also", "1/hour", per=per, routes=["/health"])
    make_policy("own", "1/hour", routes=["/search"])
    answers(ann, bob, path="/search"), answers(bob, path="/health")
    request_id, _ = refuse(ann), refuse(bob)
    shown = run("usage", request_id)
    assert "user:ann" in shown and "bob" not in shown
    run("reset", request_id)
    assert answers(ann, bob, path="/search") + answers(bob, path="/health") + answers(ann) == [200, 429, 429, 200]
    assert f"user:pk={bob.user.pk}" not in history()
    assert re.search(r"Refused most\n.*\n\S+ shared 3 429", run("activity"))


def test_a_shared_budgets_request_id_names_the_address_that_was_refused():
    make_policy("shared", "1/hour", per=["url:plugin"], routes=["/plugins/**"])
    make_policy("own", "1/hour", routes=["/search"])
    callers = at("10.0.0.1"), at("10.0.0.2")
    answers(*callers, path="/search")
    request_id, _ = map(refuse, callers)
    run("reset", request_id)
    assert answers(*callers, path="/search") == [200, 429]


def test_a_deleted_users_request_id_does_not_stand_for_the_address(ann, client):
    make_policy("logs", "1/hour", routes=["/plugins/**"])
    request_id, _ = refuse(ann), refuse(client)
    ann.user.delete()
    assert "Reset 1 budget of" in run("reset", request_id)
    assert answers(client) == [429]


def test_a_key_that_code_gave_is_the_caller():
    make_policy("jobs", "1/hour")
    for key in ("one key", "another"):
        charge("jobs", key=key)
    with pytest.raises(RateLimited) as raised:
        charge("jobs", key="one key")
    run("reset", raised.value.refusal.request_id)
    assert [peek("jobs", key=key).remaining for key in ("one key", "another")] == [1, 0]


def test_request_ids_that_begin_alike_are_told_apart():
    make_policy("logs", "1/hour", per=["ip"], routes=["/plugins/**"])
    request_id = refuse(caller := at("203.0.113.5"))
    for place in (8, 15):  # Eight digits are so few that two callers' ids could share them.
        another = request_id[:place] + ("1" if request_id[place] == "0" else "0") + request_id[place + 1 :]
        with suppress(CommandError):
            run("reset", another)
        assert answers(caller) == [429]
    run("reset", request_id)
    assert answers(caller) == [200]


@pytest.mark.usefixtures("any_store")
@pytest.mark.parametrize("per", [["user_or_ip"], ["url:plugin", "user_or_ip"], ["ip", "user_or_ip"]])
@pytest.mark.parametrize("subject", ["127.0.0.1", "127.0.0.0/24"])
@pytest.mark.parametrize("options", [[], ["--policy", "logs"]])
def test_an_address_leaves_its_signed_in_users_alone(ann, client, per, subject, options):
    make_policy("logs", "1/hour", per=per, routes=["/plugins/**"])
    refuse(client), refuse(ann)
    assert run("usage", subject).count("0 of 1") == 1
    run("reset", subject, *options)
    assert answers(client, ann) == [200, 429]
    assert "user:" not in history()


@pytest.mark.parametrize("per", [["team"], ["api_key"], ["api_key", "ip"]])
def test_an_address_leaves_its_users_teams_and_tokens_alone(alice_client, per):
    make_policy("api", "1/hour", per=per, routes=["/api/**"])
    refuse(alice_client, "/api/items")
    for options in ([], ["--policy", "api"]):
        assert "Reset 0 budgets" in run("reset", "127.0.0.1", *options)
    assert answers(alice_client, path="/api/items") == [429]
    assert not history()


def test_a_user_has_no_share_in_the_budget_of_anonymous_callers(ann, client):
    make_policy("guests", "1/hour", per=["ip"], who="anonymous", routes=["/search"])
    make_policy("logs", "1/hour", routes=["/plugins/**"])
    refuse(client, "/search")
    assert "guests" not in run("usage", refuse(ann))


@pytest.mark.usefixtures("any_store")
@pytest.mark.parametrize("by_id", [False, True])
def test_a_rows_reset_clears_that_row(admin_client, ann, bob, by_id):
    make_policy("logs", "1/hour", "5/day", per=["url:plugin", "user_or_ip"], routes=["/plugins/**"])
    request_id = refuse(ann)
    subject = request_id if by_id else "ann"
    [(label, form)] = [row for row in rows(admin_client, subject).items() if "1/hour" in row[0]]
    refuse(ann, CHAT), refuse(bob)
    before = rows(admin_client, subject)
    assert len(before) == 4
    assert "Reset 1 budget of" in admin_client.post(url("reset"), form, follow=True).text
    assert before.keys() - rows(admin_client, subject).keys() == {label}
    assert answers(ann, bob) + answers(ann, path=CHAT) == [200, 429, 429]
    assert re.fullmatch(rf"budget of url:plugin:maps user:pk={ann.user.pk} \(1/hour\): .*", history())


def test_a_shared_row_can_be_reset_and_the_history_says_whose_it_was(admin_client, ann):
    make_policy("teams", "1/hour", per=["team"], routes=["/plugins/**"])
    refuse(ann)
    [form] = rows(admin_client, "ann").values()
    admin_client.post(url("reset"), form)
    assert answers(ann) == [200]
    assert re.match(rf"budget of team:acme \(1/hour\) for user:pk={ann.user.pk}:", history())


def test_a_form_cannot_name_a_budget_that_its_look_up_does_not_show(admin_client, ann, bob):
    make_policy("logs", "1/hour", per=["url:plugin", "user_or_ip"], routes=["/plugins/**"])
    refuse(ann), refuse(bob)
    [form] = rows(admin_client, "bob").values()
    for change in ({"q": "ann"}, {"q": "127.0.0.1"}, *({"budget": junk} for junk in ("", "\x00", "{*}", "9" * 5000))):
        assert "Nothing was reset" in admin_client.post(url("reset"), form | change, follow=True).text
    assert answers(ann, bob) == [429, 429]
    assert not history()


def test_the_history_of_a_large_reset_is_short():
    make_policy("logs", "1/hour", routes=["/plugins/**"])
    answers(*(at(f"10.0.0.{number}") for number in range(30)))
    run("reset", "10.0.0.0/24")
    assert len(lines := history().splitlines()) == 21
    assert lines[-1].startswith("10 more budgets for ip:10.0.0.0/24")


def test_a_refusal_before_authentication_asks_for_the_user_or_key(admin_client, alice_client):
    make_policy("edge", "1/hour", per=["ip"], routes=["/api/**"])
    make_policy("keys", "1/hour", per=["api_key"], routes=["/api/**"])
    request_id = refuse(alice_client, "/api/items")
    asks = "the user or the key"
    assert asks in run("reset", request_id)
    for shown in (run("usage", request_id), admin_client.get(url("usage"), {"q": request_id}).text):
        assert asks in shown
        assert "No lock, block or reached limit" not in shown
    refusal = alice_client.get("/api/items").json()
    assert refusal["policy"] == "keys"
    assert asks in run("usage", "127.0.0.1")
    assert asks not in run("usage", refusal["requestId"])


def test_a_ban_is_lifted(admin_client, client):
    make_policy("logs", "1/hour", per=["ip"], ban=["1h"], routes=["/plugins/**"])
    refuse(client)
    for page in ("activity", "usage"):
        assert ">Lift ban</button>" in admin_client.get(url(page), {"q": "127.0.0.1"}).text
    told = run("reset", "127.0.0.1")
    assert told.startswith("Lifted the ban of ip:127.0.0.1.")
    assert "Reset 1 budget" not in told
    assert answers(client) == [200]
