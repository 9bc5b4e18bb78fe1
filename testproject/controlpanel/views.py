"""Views name their policy with ``@ratelimit`` or DRF's ``throttle_scope``. The figures are in policies.toml."""

import time
from collections.abc import Iterator

from django.conf import settings
from django.http import HttpRequest, JsonResponse, StreamingHttpResponse
from rest_framework.authtoken.views import ObtainAuthToken
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from ratelimits import ratelimit
from testproject.views import SignedInView


def slow_stream(word: str) -> StreamingHttpResponse:
    def lines() -> Iterator[str]:
        for number in range(1, 7):
            yield f"{word} {number}\n"
            time.sleep(settings.STREAM_PAUSE)

    return StreamingHttpResponse(lines(), content_type="text/plain")


def health(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"ok": True})


@ratelimit("auth")
class SignIn(ObtainAuthToken):
    """DRF's own view. Lockout needs no code here."""


class CheckSecret(APIView):
    throttle_scope = "auth"

    def post(self, request: Request) -> Response:
        return Response({"valid": False})


class Whois(SignedInView):
    throttle_scope = "upstream"

    def get(self, request: Request) -> Response:
        return Response({"domain": "example.com", "registered": True})


class RegisterDomain(SignedInView):
    throttle_scope = "upstream"

    def post(self, request: Request) -> Response:
        return Response({"ordered": True})


class SendOut(APIView):
    throttle_scope = "strict"

    def post(self, request: Request) -> Response:
        return Response({"sent": True})


class SshKeys(SignedInView):
    def get(self, request: Request) -> Response:
        return Response({"keys": []})

    @ratelimit("ssh-keys")
    def post(self, request: Request) -> Response:
        return Response({"added": True})


class SshKey(SignedInView):
    throttle_scope = "ssh-keys"

    def delete(self, request: Request, id: int) -> Response:
        return Response({"removed": id})


class ExportReport(SignedInView):
    throttle_scope = "concurrent"

    def get(self, request: Request) -> StreamingHttpResponse:
        return slow_stream("row")


class RunMigration(SignedInView):
    throttle_scope = "concurrent"

    def post(self, request: Request) -> StreamingHttpResponse:
        return slow_stream("step")


class PluginSearch(SignedInView):
    throttle_scope = "plugin-strict"

    def get(self, request: Request, plugin: str) -> Response:
        return Response({"plugin": plugin, "results": []})


class PluginReindex(SignedInView):
    throttle_scope = "plugin-heavy"

    def post(self, request: Request, plugin: str) -> Response:
        return Response({"plugin": plugin, "started": True})


class PluginLogs(SignedInView):
    throttle_scope = "plugin-stream"

    def get(self, request: Request, plugin: str) -> StreamingHttpResponse:
        return slow_stream("line")
