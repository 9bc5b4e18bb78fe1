import json
from typing import Any

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.cache import never_cache
from rest_framework.decorators import api_view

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


@never_cache
@api_view()
def usage_bar(request: Any) -> HttpResponse:
    """An API view, since the home page calls with tokens. An account page would have the tag in its own template."""
    return render(request, "demo/usage.html", {"policy": read_tour()["usage_bar"]})
