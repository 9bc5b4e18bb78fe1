"""A site for real servers. A view that waits notes its arrival in a file, and goes on when another appears."""

import asyncio
import gc
import os
import time
from pathlib import Path

from django.contrib.auth import authenticate
from django.contrib.auth.backends import ModelBackend
from django.db import connection
from django.http import FileResponse, HttpResponse, StreamingHttpResponse
from django.urls import path

from ratelimits import ratelimit
from tests.support import views


def arrive(request):
    """Returns the file to wait for."""
    gate = request.headers["X-Caller"]
    with open(f"{gate}.arrivals", "a") as arrivals:
        arrivals.write(f"{os.getpid()}\n")
    return Path(f"{gate}.open")


def slow_key(request):
    gate = arrive(request)
    while not gate.exists():
        time.sleep(0.02)
    return gate.stem


def wait(request):
    slow_key(request)
    if "password" in request.GET:
        authenticate(request, username="alice", password=request.GET["password"])
    return views.plain(request)


async def wait_async(request):
    gate = arrive(request)
    while not gate.exists():
        await asyncio.sleep(0.02)
    return views.plain(request)


def stream(request):
    gc.disable()  # As on a quiet server: a slot must not wait for the collector.
    gate = arrive(request)

    def chunks():
        while not gate.exists():
            yield b"."
            time.sleep(0.02)
        views.plain(request)

    async def chunks_async():
        while not gate.exists():
            yield b"."
            await asyncio.sleep(0.02)
        views.plain(request)

    return StreamingHttpResponse(chunks() if "wsgi.input" in request.META or "sync" in request.GET else chunks_async())


def file(request):
    arrive(request)
    return FileResponse(open("large", "rb"))


def large(request):
    arrive(request)
    return HttpResponse(Path("large").read_bytes())


class SlowBackend(ModelBackend):
    """Takes as long as a real hasher, and adds a character to a file for each password that it checks."""

    def authenticate(self, request, **credentials):
        with open("checked", "a") as checked:
            checked.write(".")
        time.sleep(0.3)
        return super().authenticate(request, **credentials)


def count_queries(get_response):
    def middleware(request):
        queries = []
        with connection.execute_wrapper(lambda execute, *query: queries.append(query[0]) or execute(*query)):
            response = get_response(request)
        response["X-Queries"] = ";".join(queries)
        return response

    return middleware


urlpatterns = [path("async", ratelimit("five")(views.plain_async))]
for prefix in ("slot", "successes", "failures", "bad_credentials", "retry", "slow", "early", "both", "free"):
    for view in (views.plain, views.plain_async, wait, wait_async, stream, file, large):
        urlpatterns.append(path(f"{prefix}/{view.__name__}", view))
    urlpatterns.append(path(f"{prefix}/api", views.Api.as_view()))
