"""The monitoring site's endpoint that is charged by tokens."""

from datetime import UTC, datetime

import pytest

from ratelimits import charge
from tests.support.clients import Caller, budget, hang_up
from tests.support.examples import install

ASK, QUESTION = "POST /ai/ask", {"prompt": "What is wrong?", "max_tokens": 97}


@pytest.fixture(autouse=True)
def _site(db, settings, clock):
    install("monitoring", settings)
    settings.TOKEN_PAUSE = 0


def tokens(user):
    [found] = [each for each in Caller(user).get("/api/v1/usage").json()["budgets"] if each["policy"] == "tokens"]
    return found


def test_the_estimate_is_charged_first_and_the_true_cost_once_the_answer_has_ended():
    response = Caller("alice").send(ASK, QUESTION)
    assert (budget(response), tokens("bob")["used"]) == ((2000, 1900), 100)
    words = len(response.getvalue().split())
    assert (tokens("bob")["used"], tokens("carol")["used"]) == (3 + words, 0)


def test_a_client_that_hangs_up_pays_the_estimate():
    response = Caller("alice", session=True).send(ASK, QUESTION)
    next(response.streaming_content)
    hang_up(response)
    assert tokens("alice")["used"] == 100


def test_a_team_that_runs_out_waits_for_its_billing_day(clock):
    carol = Caller("carol")
    carol.drain(5, ASK, QUESTION)
    billing_day = datetime(2030, 1, 12, 22, tzinfo=UTC)
    assert (tokens("carol")["remaining"], tokens("carol")["reset"]) == (0, billing_day.timestamp())
    clock.move_to(billing_day)
    assert budget(carol.send(ASK, QUESTION)) == (500, 400)


@pytest.mark.parametrize("question", [{}, [], {"prompt": "Why?", "max_tokens": -5}])
def test_a_question_that_is_not_valid_is_free(question):
    assert Caller("alice").send(ASK, question).status_code == 400
    assert tokens("alice")["used"] == 0


def test_a_refusal_says_when_there_is_more():
    charge("tokens", key="globex", cost=500)
    assert "Jan. 12, 2030, 10 p.m." in Caller("carol").send(ASK, QUESTION).json()["detail"]
