"""The same trivial view behind each limiter, called through Django's real WSGI and ASGI handlers."""

import asyncio
import io
import itertools
import tempfile
import time
from time import perf_counter_ns

import redis
import tomli_w
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler, ASGIRequest
from django.core.handlers.wsgi import WSGIHandler, WSGIRequest
from django.core.management import call_command
from django.http import HttpResponse
from django.urls import path
from django_ratelimit.decorators import ratelimit as django_ratelimit
from django_smart_ratelimit import rate_limit as smart_ratelimit
from ninja import NinjaAPI
from rest_framework.authentication import TokenAuthentication
from rest_framework.renderers import JSONRenderer
from rest_framework.response import Response
from rest_framework.throttling import UserRateThrottle
from rest_framework.views import APIView

from ratelimits import ratelimit
from ratelimits.throttling import PolicyThrottle
from tests.benchmarks.harness import MIDDLEWARE, OURS, Contender

_numbers = itertools.count()
_loop = asyncio.new_event_loop()


def import_policy(name, **fields):
    """Through the command, which every version of the package has."""
    with tempfile.NamedTemporaryFile(suffix=".toml") as file:
        tomli_w.dump({"policies": {name: fields}}, file)
        file.flush()
        call_command("ratelimits", "import", file.name, stdout=io.StringIO(), stderr=io.StringIO())


def plain_view(request, **kwargs):
    return HttpResponse("ok")


async def async_view(request, **kwargs):
    return HttpResponse("ok")


def too_many(request, exception):
    return HttpResponse(status=429)


def api_view(throttles):
    class View(APIView):
        authentication_classes, renderer_classes, throttle_classes = [TokenAuthentication], [JSONRenderer], throttles

        def get(self, request, **kwargs):
            return Response({"ok": True})

    return View.as_view()


def ninja_view():
    api = NinjaAPI(urls_namespace=f"api{next(_numbers)}")

    @api.get("/")
    def things(request):
        return {"ok": True}

    return next(pattern.callback for pattern in api.urls[0] if pattern.name == "things")


def timed(call):
    def block(count):
        times = []
        for _ in range(count):
            started = perf_counter_ns()
            call()
            times.append(perf_counter_ns() - started)
        return times

    return block


FLOOR = "The floor: an empty script on a held redis-py connection"


def empty_script(server):
    connection = redis.Connection(host="127.0.0.1", port=server.port)
    sha = server.client.script_load("return 1")

    def call():
        connection.send_command("EVALSHA", sha, 0)
        connection.read_response()

    return call


class Traffic:
    """One kind of request, and a contender for each way of limiting it. Every answer's status is checked."""

    def __init__(self, *, asgi=False, callers=1000, status=200, token=None, ids=False, idle=0):
        """``idle`` is the seconds between two requests."""
        self.idle = idle
        self.asgi, self.callers, self.status, self.token, self.ids = asgi, callers, status, token, ids
        self.view = async_view if asgi else plain_view
        self._baselines = {}

    def _contender(self, name, view, middleware=(), baseline=None, place=None):
        place = place or self._place()
        urls = type("urls", (), {"urlpatterns": [path(f"{place}/<int:pk>" if self.ids else place, view)]})
        handler_class, request_class = (ASGIHandler, ASGIRequest) if self.asgi else (WSGIHandler, WSGIRequest)
        listed, settings.MIDDLEWARE = settings.MIDDLEWARE, [*MIDDLEWARE, *middleware]
        handler, settings.MIDDLEWARE = handler_class(), listed
        handler.request_class = type("Request", (request_class,), {"urlconf": urls})
        sent, network, send = itertools.count(), next(_numbers), self._asgi if self.asgi else self._wsgi

        def requests(count):
            for number in itertools.islice(sent, count):
                caller = number * 7919 % self.callers
                address = f"{10 + network % 200}.{caller >> 16}.{caller >> 8 & 255}.{caller & 255}"
                yield f"/{place}/{number}" if self.ids else f"/{place}", address, number

        def block(count):
            answers = send(handler, list(requests(count)))
            for number, status, _ in answers:
                assert status == (self.status if baseline else 200) or number < 100, (name, status)
            return [elapsed for _, _, elapsed in answers]

        if baseline and baseline not in self._baselines:
            unlimited = {"plain": plain_view, "async": async_view, "api": api_view([]), "ninja": ninja_view()}[baseline]
            self._baselines[baseline] = self._contender("No limiter", unlimited)
        return Contender(name, block, self._baselines.get(baseline))

    def _place(self):
        return f"api/v1/things{next(_numbers):04}"

    def _wsgi(self, handler, requests):
        answers, statuses = [], []
        for url, address, number in requests:
            environ = {
                "REQUEST_METHOD": "GET",
                "PATH_INFO": url,
                "REMOTE_ADDR": address,
                "HTTP_HOST": "localhost",
                "HTTP_ACCEPT": "*/*",
                "wsgi.input": io.BytesIO(),
                "wsgi.url_scheme": "http",
                "wsgi.multithread": False,
            }
            if self.token:
                environ["HTTP_AUTHORIZATION"] = f"Token {self.token[number % len(self.token)]}"
            if self.idle:
                time.sleep(self.idle)
            started = perf_counter_ns()
            response = handler(environ, lambda status, headers: statuses.append(status))
            b"".join(response)
            response.close()
            answers.append((number, int(statuses.pop()[:3]), perf_counter_ns() - started))
        return answers

    def _asgi(self, handler, requests):
        async def one(url, address, number):
            scope = {"type": "http", "method": "GET", "path": url, "client": (address, 4000), "query_string": b""}
            scope["headers"] = [(b"host", b"localhost"), (b"accept", b"*/*")]
            incoming, outgoing = asyncio.Queue(), asyncio.Queue()
            incoming.put_nowait({"type": "http.request"})
            started = perf_counter_ns()
            await handler(scope, incoming.get, outgoing.put)
            return number, outgoing.get_nowait()["status"], perf_counter_ns() - started

        async def every():
            return [await one(*request) for request in requests]

        return _loop.run_until_complete(every())

    def ours(self, entry, policies, name=None):
        """``policies`` are each a policy's fields. The decorator names them; the others find them by route."""
        place = self._place()
        names = [f"p{next(_numbers)}" for _ in policies]
        for policy, fields in zip(names, policies, strict=True):
            import_policy(policy, **fields, routes=[] if entry == "decorator" else [f"/{place}/**"])
        name, kind, view = name or f"ours, {entry}", "async" if self.asgi else "plain", self.view
        if entry == "decorator":
            for policy in names:
                view = ratelimit(policy)(view)
        elif "Ninja" in entry:
            view, kind = ninja_view(), "ninja"
        elif entry != "middleware":
            view, kind = api_view([PolicyThrottle] if "throttle" in entry else []), "api"
        contender = self._contender(name, view, [OURS] if "middleware" in entry else [], kind, place)
        contender.policies = names
        return contender

    def floor(self, server):
        """Inside a request, where it costs about twice what it does in a tight loop."""
        call = empty_script(server)

        def view(request):
            call()
            return plain_view(request)

        async def blocking_view(request):
            return view(request)

        return self._contender(FLOOR, blocking_view if self.asgi else view, baseline="async" if self.asgi else "plain")

    def drf(self, rates):
        """It keeps its counts in the default cache."""
        group = f"g{next(_numbers)}"
        throttles = [
            type("T", (UserRateThrottle,), {"rate": rate, "scope": f"{group}-{n}"}) for n, rate in enumerate(rates)
        ]
        return self._contender("DRF's throttle", api_view(throttles), baseline="api")

    def peers(self, rates):
        """Each peer keeps its counts in the same Redis, keyed by user or address."""
        group, peers = f"g{next(_numbers)}", [self.drf(rates)]
        if self.token:  # The decorators run before DRF has read the token.
            return peers
        view, smart = plain_view, self.view
        for number, rate in enumerate(rates):
            view = django_ratelimit(f"{group}-{number}", key="ip", rate=rate)(view)
            smart = smart_ratelimit(lambda r, *a, n=number, **k: f"{group}-{n}-{r.META['REMOTE_ADDR']}", rate)(smart)
        answer_429 = ["django_ratelimit.middleware.RatelimitMiddleware"] if self.status == 429 else []
        peers.append(self._contender("django-ratelimit", view, answer_429, "plain"))
        peers.append(self._contender("django-smart-ratelimit", smart, baseline="async" if self.asgi else "plain"))
        return peers
