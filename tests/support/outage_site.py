"""The site that faults are tried on. Policies find these views by their paths."""

import os
import time

from django.conf import settings
from django.http import HttpResponse, JsonResponse
from django.urls import path

from ratelimits import ratelimit
from ratelimits.rules import cache as live
from ratelimits.stores import all_stores

if getattr(settings, "HASTE", False):  # What takes up to a minute takes a second.
    live.THOROUGH_EVERY = live.live._sweeping._delay = 1.0


def page(request, **kwargs):
    return HttpResponse("ok")


def state(request):
    time.sleep(0.02)  # So that parallel requests reach every worker.
    down = [bool(guarded.down_since) for guarded in all_stores()]
    return JsonResponse({"pid": os.getpid(), "down": down, "built_at": live.get_rules().built_at})


def broken(request):
    raise RuntimeError("A site's function failed.")


urlpatterns = [path("state", state), path("named", ratelimit("named")(page)), path("<kind>/<key>", page)]
