"""The URLs of a site whose own tests are run with and without us."""

from django.conf import settings
from django.contrib.auth.models import User
from django.http import HttpResponse
from django.urls import path
from rest_framework.decorators import api_view
from rest_framework.response import Response


def page(request):
    return HttpResponse()


async def async_page(request):
    return HttpResponse()


@api_view()
def count(request):
    return Response(User.objects.count())


class NoDatabaseBackend:
    def authenticate(self, request, username=None, password=None):
        return User(username=username) if username == password == "remote" else None


contact = page
if "ratelimits" in settings.INSTALLED_APPS:
    from ratelimits import ratelimit

    contact = ratelimit("contact", default="3/hour")(page)

urlpatterns = [path("", page), path("async/", async_page), path("count/", count), path("contact/", contact)]
