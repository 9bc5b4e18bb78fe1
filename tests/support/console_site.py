"""A small site for the console's tests."""

from django.contrib import admin
from django.contrib.staticfiles.views import serve
from django.http import HttpResponse
from django.urls import path
from rest_framework.response import Response
from rest_framework.views import APIView

from ratelimits import ratelimit
from ratelimits.views import limits_page


def team(request):
    return request.user.last_name or None if request.user.is_authenticated else None


def team_of_token(request):
    return request.auth.user.last_name


def strict_csp(get_response):
    def middleware(request):
        response = get_response(request)
        response["Content-Security-Policy"] = "default-src 'self'"
        return response

    return middleware


def page(request, **arguments):
    return HttpResponse("ok")


class Items(APIView):
    def get(self, request, **arguments):
        return Response({})

    post = get


class Export(Items):
    throttle_scope = "export"


class Audited(Items):
    throttle_scope = "export"

    def initial(self, request, *args, **kwargs):
        """Code that runs here could change the scope."""
        super().initial(request, *args, **kwargs)


urlpatterns = [
    path("back-office/", admin.site.urls),
    path("static/<path:path>", serve, {"insecure": True}),
    path("limits", limits_page),
    path("health", page),
    path("search", page),
    path("contact", ratelimit("contact")(lambda request: HttpResponse("sent"))),
    path("api/items", Items.as_view()),
    path("api/items/<int:id>", Items.as_view()),
    path("api/export", Export.as_view()),
    path("audited", Audited.as_view()),
    path("plugins/<slug:plugin>/logs/<int:id>", page),
]
