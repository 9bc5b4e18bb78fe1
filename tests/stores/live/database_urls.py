"""Views that write and then roll back, for sites with ``ATOMIC_REQUESTS``."""

from django.contrib.auth.models import Group
from django.urls import path
from rest_framework.exceptions import NotFound
from rest_framework.views import APIView

from tests.support import outage_site


class Missing(APIView):
    def get(self, request):
        Group.objects.filter(name="none").update(name="any")
        raise NotFound


class CountsApart:
    """A router that gives the counts an alias of their own."""

    def db_for_write(self, model, **hints):
        return "counts" if model._meta.label == "ratelimits.Count" else None


urlpatterns = [path("api", Missing.as_view()), *outage_site.urlpatterns]
