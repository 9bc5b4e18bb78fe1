from django.apps import apps
from django.urls import path
from rest_framework.decorators import api_view
from rest_framework.response import Response


@api_view()
def data(request):
    return Response({})


urlpatterns = [path("api/data", data)]
if apps.is_installed("django.contrib.admin"):
    from django.contrib.admin import AdminSite

    from ratelimits.admin import register

    ops = AdminSite(name="ops")
    register(ops)
    urlpatterns.append(path("ops/", ops.urls))
