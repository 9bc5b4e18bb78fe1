import json

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.cache import never_cache

from ratelimits.models import Policy
from testproject.demo.catalogue import read_tour, tokens


@never_cache
def home(request: HttpRequest) -> HttpResponse:
    tour = read_tour()
    policies = {policy.name: policy for policy in Policy.objects.prefetch_related("limits")}
    for stops in tour["sections"].values():
        for stop in stops:
            stop["policy"] = policies.get(stop.get("policy"))
            stop["body"] = json.dumps(stop["body"]) if "body" in stop else ""
    context = {"tokens": tokens(), "site": settings.DEMO_SITE, "policies": policies.values()}
    return render(request, "demo/home.html", tour | context)
