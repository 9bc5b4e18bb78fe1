from django.contrib import admin
from django.http import HttpResponse
from django.urls import path
from rest_framework.response import Response
from rest_framework.views import APIView


def page(request, **kwargs):
    return HttpResponse("ok")


class Report(APIView):
    throttle_scope = "reports"

    def get(self, request):
        return Response("ok")


def team(request):
    return request.headers.get("X-Team")


def names(request):
    return 2


urlpatterns = [
    path("admin/", admin.site.urls),
    path("page", page),
    path("vps/<int:vps_id>", page),
    path("report", Report.as_view()),
]
