"""The site that faults are tried on. Policies find these views by their paths."""

import os
import time

from django.conf import settings
from django.http import HttpResponse, JsonResponse
from django.urls import path

from ratelimits import ratelimit
from tests.support import internals

if getattr(settings, "HASTE", False):  # What takes up to a minute takes a second.
    internals.look_for_raw_sql_every_second()


def page(request, **kwargs):
    return HttpResponse("ok")


def state(request):
    time.sleep(0.02)  # So that parallel requests reach every worker.
    return JsonResponse({"pid": os.getpid(), **internals.worker_state()})


urlpatterns = [path("state", state), path("named", ratelimit("named")(page)), path("<kind>/<key>", page)]
