"""A metered API for real servers. A team's plan starts at the time in a file."""

import time
from datetime import datetime
from pathlib import Path

from django.contrib.auth.models import Group
from django.db import transaction
from django.http import HttpResponse
from django.urls import path

from ratelimits import Plan, settle

RATELIMITS = {
    "KEYS": {"team": f"{__name__}.team"},
    "COSTS": {"estimate": f"{__name__}.estimate"},
    "PLANS": {"team": f"{__name__}.plan"},
}


def team(request):
    return request.headers["X-Team"]


def estimate(request):
    return 10


def plan(team):
    return Plan(started=datetime.fromisoformat(Path("started").read_text()))


def ask(request):
    settle("tokens", request=request, cost=3)
    return HttpResponse()


@transaction.atomic
def slow(request):
    """It reads, and writes only after the records' job has run."""
    Group.objects.exists()
    time.sleep(1.5)
    Group.objects.create(name="answered")
    return HttpResponse()


urlpatterns = [path("ask", ask), path("slow", slow)]
