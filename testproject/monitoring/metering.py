"""An endpoint that is charged by tokens, under each team's plan."""

import random
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from django.conf import settings
from django.http import StreamingHttpResponse
from rest_framework import serializers
from rest_framework.request import Request

from ratelimits import Plan, ratelimit, settle
from testproject.views import SignedInView

# A real site would read these from its subscriptions table.
PLANS = {
    "acme": Plan(tier="pro", started=datetime(2024, 1, 31, 9, 30, tzinfo=ZoneInfo("Europe/Berlin"))),
    "globex": Plan(started=datetime(2024, 6, 12, 17, tzinfo=ZoneInfo("America/New_York"))),
}
SENTENCES = [
    "The certificate of example.com expires in nine days.",
    "Its last renewal failed, because the DNS challenge timed out.",
    "Two checks from Frankfurt were slow at about the same time.",
    "No other host shares that name server.",
    "Renew the certificate by hand, and then run the check again.",
]


class Question(serializers.Serializer[None]):
    prompt = serializers.CharField(max_length=1000)
    max_tokens = serializers.IntegerField(min_value=1, max_value=200, default=100)


def plan(team: str) -> Plan | None:
    return PLANS.get(team)


def estimate(request: Any) -> int:
    """The most that the answer can cost. A word is a token, and a question that is not valid is free."""
    question = Question(data=request.data)
    if not question.is_valid():
        return 0
    return len(question.validated_data["prompt"].split()) + int(question.validated_data["max_tokens"])


def mock_model(max_tokens: int) -> Iterator[str]:
    """Nobody knows beforehand how much it will say."""
    for word in " ".join(SENTENCES[: random.randint(2, len(SENTENCES))]).split()[:max_tokens]:
        time.sleep(settings.TOKEN_PAUSE)
        yield f"{word} "


@ratelimit("tokens")
class Ask(SignedInView):
    def post(self, request: Request) -> StreamingHttpResponse:
        question = Question(data=request.data)
        question.is_valid(raise_exception=True)

        def answer() -> Iterator[str]:
            used = len(question.validated_data["prompt"].split())
            for token in mock_model(question.validated_data["max_tokens"]):
                used += 1
                yield token
            settle("tokens", request=request, cost=used)  # A client that hangs up before this pays the estimate.

        return StreamingHttpResponse(answer(), content_type="text/plain")
